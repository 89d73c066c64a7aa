# Writes absorption.json, the values that tests/absorption/test_against_r.py compares with.
# That test module, run as a script with a directory as its argument, writes the panels there.
# Then, from this directory: Rscript absorption.R DIRECTORY fixest, and again with clubSandwich.
arguments <- commandArgs(TRUE)
library(jsonlite)
cases <- fromJSON(file.path(arguments[1], "cases.json"), simplifyVector = FALSE)
results <- if (file.exists("absorption.json")) fromJSON("absorption.json") else list()

run_fixest <- function(case, d) {
  formula <- as.formula(paste(case$terms, "|", gsub(":", "^", case$absorbed)))
  fit <- fixest::feols(formula, d, weights = d$weight, fixef.tol = 1e-10, fixef.iter = 1e5)
  values <- lapply(case$clusters, function(columns) {
    unname(c(fixest::se(fit, cluster = reformulate(unlist(columns)))))
  })
  list(coef = unname(coef(fit)), n = nobs(fit), within_r2 = unname(fixest::r2(fit, "wr2")),
       CR1 = setNames(values, sapply(case$clusters, paste, collapse = " ")))
}

run_club_sandwich <- function(case, d) {
  if (is.null(case$dummies)) return(NULL)
  x <- model.matrix(as.formula(paste(case$terms, "+", case$dummies)), d) * sqrt(d$weight)
  y <- model.response(model.frame(as.formula(case$terms), d)) * sqrt(d$weight)
  decomposition <- qr(x)
  x <- x[, decomposition$pivot[seq_len(decomposition$rank)]]
  fit <- lm(y ~ 0 + x)
  slopes <- 1 + seq_along(attr(terms(as.formula(case$terms)), "term.labels"))
  test <- clubSandwich::coef_test(fit, "CR2", cluster = d[[case$clusters[[1]][[1]]]], coefs = slopes)
  list(se = test$SE, df = test$df_Satt, classical = unname(sqrt(diag(vcov(fit)))[slopes]))
}

run <- if (arguments[2] == "fixest") run_fixest else run_club_sandwich
results[[arguments[2]]] <- Map(function(name, case) {
  run(case, read.csv(file.path(arguments[1], paste0(name, ".csv"))))
}, names(cases), cases)
write_json(results, "absorption.json", digits = I(15), auto_unbox = TRUE, pretty = TRUE)
