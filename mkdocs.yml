site_name: hatmatrix
site_description: Fast, accurate least squares with honest errors by default.

# This theme ships its fonts. Its highlighter would come from the network, so it is off.
theme:
  name: readthedocs
  highlightjs: false

extra_css: [tables.css]

nav:
  - Start: index.md
  - Recipes: recipes.md
  - Coming from other tools: coming-from.md
  - Estimation:
      - Fitting: fitting.md
      - Fixed effects: fixed-effects.md
      - Groups and rolling windows: many-fits.md
      - Standard errors and tests: inference.md
      - Effects and contrasts: effects.md
      - Checking: check.md
      - Reports and plots: report.md
      - Large data: large-data.md
  - Prediction:
      - Predicting: prediction.md
      - Forecasting: forecasting.md
      - From a raw table: raw-tables.md
      - Smoothers: smoothers.md
      - Surfaces and curves by level: smooth-terms.md
      - Neighbours, kernels, trees: local-smoothers.md
  - Methods:
      - Outline: methods.md
      - Tutorial: tutorial.md
      - Theory: theory.md
      - Prediction intervals: intervals.md
      - Coverage of errors: coverage.md
  - Reference:
      - Formulas: formulas.md
      - Files: files.md
      - Column types: types.md
      - Command line: command-line.md
      - API: api.md
      - Model file: model-file.md
      - Limits: limits.md
      - Performance: performance.md
      - Speed by feature: speed-table.md
      - Architecture: architecture.md

# With --strict, a page left out of the menu or a link to no heading fails the build.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
