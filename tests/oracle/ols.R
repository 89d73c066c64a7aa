# Writes ols.json. Run from this folder with: Rscript ols.R
# Needs the packages AER, carData, clubSandwich, ggplot2, jsonlite, MASS and sandwich.
library(splines)

# The tests read the same tables without declared levels, so sort them as hatmatrix does.
public <- function(package, name) {
  holder <- new.env()
  data(list = name, package = package, envir = holder)
  table <- as.data.frame(holder[[name]])
  for (column in names(table)) {
    if (is.factor(table[[column]])) {
      text <- as.character(table[[column]])
      levels <- unique(text[!is.na(text)])
      table[[column]] <- factor(text, levels[order(tolower(levels), method = "radix")])
    }
  }
  table
}

fit_case <- function(package, name, formula, weights = NA) {
  table <- public(package, name)
  table$.w <- if (is.na(weights)) NULL else table[[weights]]
  fit <- if (is.na(weights)) lm(formula, table) else lm(formula, table, weights = .w)
  kept <- !is.na(coef(fit))
  root <- if (is.na(weights)) 1 else sqrt(weights(fit))
  x <- model.matrix(fit)[, kept, drop = FALSE] * root
  frame <- model.frame(fit)
  offset <- if (is.null(model.offset(frame))) 0 else model.offset(frame)
  y <- (model.response(frame) - offset) * root
  scaled <- lm(y ~ 0 + x)
  se <- lapply(c(HC0 = "HC0", HC1 = "HC1", HC2 = "HC2", HC3 = "HC3"), function(type) {
    unname(sqrt(diag(sandwich::vcovHC(scaled, type = type))))
  })
  se$classical <- unname(sqrt(diag(vcov(scaled))))
  df <- if (nrow(x) <= 1000) lapply(c(HC2 = "CR2", HC3 = "CR3"), function(type) {
    clubSandwich::coef_test(scaled, type, cluster = seq_len(nrow(x)))$df_Satt
  })
  some <- unique(round(seq(1, nrow(x), length.out = 12)))
  rows <- which(rownames(table) %in% rownames(frame))[some]
  # Predict the whole table, since R would take mean() afresh from whichever rows it is given.
  interval <- function(kind) {
    w <- if (is.na(weights)) 1 else table$.w
    unname(t(suppressWarnings(predict(fit, table, interval = kind, level = 0.9, weights = w))[rows, ]))
  }
  list(
    package = package, name = name, formula = formula, weights = weights, n = nobs(fit),
    coef = unname(coef(fit)), se = se, df = df, sigma = sigma(fit), loglik = c(logLik(fit)),
    r2 = if (identical(offset, 0)) summary(fit)$r.squared else NA,
    vcov_hc3 = unname(sandwich::vcovHC(scaled, type = "HC3")[2, ]),
    rows = rows - 1,
    observations = lapply(list(
      fitted = fitted(fit), residual = residuals(fit), leverage = hatvalues(fit),
      studentized = rstudent(fit), cooks_distance = cooks.distance(fit)
    ), function(values) unname(values[some])),
    mean = interval("confidence"), prediction = interval("prediction")
  )
}

fits <- list(
  fit_case("AER", "CPS1985", "log(wage) ~ education + experience + I(experience^2) + gender * union + occupation"),
  fit_case("datasets", "airquality", "sqrt(Ozone) ~ Solar.R + poly(Wind, 3) + scale(Temp) + factor(Month)"),
  fit_case("datasets", "mtcars", "mpg ~ (wt + hp + qsec)^2 + factor(cyl) + I(disp > 200)"),
  fit_case("carData", "Prestige", "prestige ~ type / education + log2(income) + ns(women, df = 3)"),
  fit_case("carData", "SLID", "log(wages) ~ bs(age, df = 6) + sex * education + language"),
  fit_case("AER", "CASchools", "read ~ I(students / teachers) + log10(income) + english + grades", "students"),
  fit_case("MASS", "Insurance", "log1p(Claims) ~ 0 + Group + Age + offset(log(Holders))", "Holders"),
  fit_case("datasets", "ChickWeight", "weight ~ Time * factor(Diet) + I(Time - mean(Time)):I(Time >= 10)"),
  fit_case("AER", "Grunfeld", "invest ~ value + capital + firm + factor(year)"),
  fit_case("datasets", "swiss", "Fertility ~ . - Examination + I(Agriculture + Education) + exp(Catholic / 100)"),
  fit_case("ggplot2", "diamonds", "log(price) ~ log(carat) * cut + color + clarity + abs(depth - 62)")
)

# A small table on which many formulas show how terms are ordered and coded.
i <- 1:48
toy <- data.frame(
  y = sin(i) + i / 10, x = cos(2 * i), z = (i %% 7) + i / 48, a = c("p", "q", "r")[i %% 3 + 1],
  b = c("u", "v")[(i %/% 3) %% 2 + 1], c = c("k", "l")[(i %/% 6) %% 2 + 1], t = i %% 5 > 1
)
formulas <- c(
  "a * b", "a:b", "0 + a:b", "a + b - 1", "x + a - 1", "x:a", "x:a + b - 1", "a / x", "a / b / c",
  "(a + b) / x", "x %in% a", "b:a + a", "(a + b + x)^2", "(a + b + c)^3 - a:b", "a * b * x",
  "x:z + a:x", "a:b:c + a", "a:x + a:z", "x:a:b + x:a", "t * x", "0 + t + a", "z:x + x", "-1 + x",
  "1", "x - 1 + 1", "a + b + a:b - a", "poly(x, 2) * b", "a:poly(z, 2)", "poly(x, 2):poly(z, 2)",
  "poly(z, 3, raw = TRUE)", "bs(z)", "bs(z, df = 5, degree = 2)", "bs(z, knots = c(2, 4))",
  "0 + bs(z, df = 6, intercept = TRUE)", "ns(z)", "ns(z, 4)", "ns(x, knots = 0, Boundary.knots = c(-0.5, 0.5))",
  "scale(x, scale = FALSE)", "scale(z, center = FALSE)", "scale(log(z + 1))", "I((z - median(z)) / sd(x))",
  "I(-x^2) + I(2^-z)", "I(z %% 2) + I(z %/% 2)", "I(x > 0 & z < 4) + I(!t | x > 0.5)", "I(a == 'q')",
  "I(a %in% c('p', 'r'))", "relevel(factor(a), ref = 'r')", "factor(a, levels = c('q', 'r', 'p'))",
  "log(z, 3) + pmax(x, 0)", "bs(z, knots = quantile(z, c(0.3, 0.6)))"
)
codings <- lapply(setNames(formulas, formulas), function(terms) {
  unname(coef(lm(paste("y ~", terms), toy)))
})

jsonlite::write_json(
  list(r = R.version.string, fits = fits, codings = codings), "ols.json",
  digits = I(15), auto_unbox = TRUE, na = "null", null = "null"
)
