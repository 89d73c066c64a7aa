# Writes marginaleffects.json, the values that tests/effects compares with. Run it from this
# directory. The package differentiates numerically, so its steps are set for 7 correct digits.
suppressMessages({library(marginaleffects); library(splines); library(jsonlite)})
data("Salaries", "SLID", package = "carData")
SLID <- na.omit(SLID)
to_list <- function(x) list(estimate = x$estimate, se = x$std.error)
options(marginaleffects_numDeriv = list(method = "Richardson"))

wages <- lm(log(wages) ~ sex * (age + I(age^2)) + language * ns(education, 3), SLID)
slopes <- function(...) to_list(avg_slopes(wages, vcov = "HC3", eps = 1e-3, ...))
salary <- lm(salary ~ rank * discipline + sex * yrs.service, Salaries)

write_json(list(
  age = slopes(variables = "age"),
  age_by_sex = slopes(variables = "age", by = "sex"),
  education = slopes(variables = "education"),
  language = slopes(variables = "language"),
  sex_at_ages = slopes(variables = "sex", by = "age",
                       newdata = datagrid(age = c(25, 50), grid_type = "counterfactual")),
  rank = to_list(avg_predictions(salary, variables = "rank", vcov = "HC3"))
), "marginaleffects.json", digits = I(15), pretty = TRUE)
