"""From the text of a formula to blocks of a design matrix. Nothing in a formula runs as code."""
