# Writes smoothers.json. Run from this folder with: Rscript smoothers.R
# Needs the packages AER, carData, ggplot2, jsonlite, MASS and mgcv.
library(mgcv)

public <- function(package, name) {
  holder <- new.env()
  data(list = name, package = package, envir = holder)
  as.data.frame(holder[[name]])
}

# Five folds for each step, which the tests repeat: row i (from 0) is in fold i * step %% 10007 %% 5.
held_out <- function(package, name, response, curved, factors = c(), steps = c(7919, 3331, 557)) {
  table <- public(package, name)
  formula <- reformulate(c(curved, factors), str2lang(response))
  table <- na.omit(table[all.vars(formula)])
  model <- reformulate(c(sprintf("s(%s)", curved), factors), str2lang(response))
  y <- eval(str2lang(response), table)
  rmse <- function(method) {
    errors <- c()
    for (step in steps) {
      fold <- ((seq_len(nrow(table)) - 1) * step) %% 10007 %% 5
      for (k in 0:4) {
        fit <- gam(model, data = table[fold != k, ], method = method)
        errors <- c(errors, y[fold == k] - predict(fit, table[fold == k, ]))
      }
    }
    sqrt(mean(errors^2))
  }
  list(
    package = package, name = name, formula = deparse1(formula), columns = I(all.vars(formula)),
    steps = I(steps), gcv = rmse("GCV.Cp"), reml = rmse("REML")
  )
}

cases <- list(
  held_out("MASS", "mcycle", "accel", "times"),
  held_out("datasets", "faithful", "eruptions", "waiting"),
  held_out("datasets", "airquality", "Ozone", c("Solar.R", "Wind", "Temp")),
  held_out("datasets", "quakes", "depth", c("lat", "long", "mag")),
  held_out("MASS", "Boston", "medv", c("lstat", "rm", "crim", "dis", "nox"), "chas"),
  held_out("carData", "Prestige", "prestige", c("income", "education", "women")),
  held_out("carData", "Salaries", "salary", c("yrs.since.phd", "yrs.service"), c("rank", "sex")),
  held_out("AER", "CASchools", "math", c("income", "english", "lunch", "students")),
  held_out("AER", "HousePrices", "log(price)", "lotsize", c("aircon", "prefer", "bathrooms")),
  held_out("AER", "CPS1988", "log(wage)", c("education", "experience"), "region", 7919),
  held_out("ggplot2", "diamonds", "log(price)", c("carat", "depth", "table"), "clarity", 7919)
)
jsonlite::write_json(cases, "smoothers.json", auto_unbox = TRUE, digits = 8, pretty = TRUE)
