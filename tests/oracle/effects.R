# Writes effects.json, the values that tests/effects compares with. Run it from this directory.
suppressMessages({
  library(emmeans); library(car); library(estimatr); library(clubSandwich); library(sandwich)
  library(jsonlite)
})
data("Salaries", "Prestige", package = "carData")

additive <- lm(salary ~ rank * discipline + yrs.service, Salaries)
means <- emmeans(additive, "rank", weights = "proportional")
pairs <- summary(contrast(means, "revpairwise"), infer = TRUE)
prestige <- lm(prestige ~ education + income + I(income^2), Prestige)
delta <- function(text) unlist(deltaMethod(setNames(coef(prestige), c("a", "e", "b", "c")), text,
                                           vcov. = unname(vcovHC(prestige)))[1:2])

# The weights and clusters are arbitrary: the comparison needs only that they vary.
Salaries$w <- 1 + Salaries$yrs.since.phd %% 7
Salaries$unit <- Salaries$yrs.since.phd %/% 4
Salaries$treated <- as.numeric(Salaries$discipline == "B")
lin <- function(...) {
  fit <- lm_lin(salary ~ treated, ~ yrs.service + yrs.since.phd, Salaries, weights = w, ...)
  list(estimate = unname(coef(fit)), se = unname(fit$std.error), df = unname(fit$df))
}
weighted <- lm(salary ~ rank + yrs.service, Salaries, weights = w)
htz <- function(cluster, type) {
  v <- vcovCR(weighted, cluster, type)
  test <- Wald_test(weighted, constrain_zero(2:3), v, test = "HTZ")
  table <- coef_test(weighted, v)
  list(se = table$SE, df = table$df_Satt, joint = c(test$Fstat, test$df_denom))
}

write_json(list(
  emmeans = as.list(summary(means)[c("emmean", "SE", "df")]),
  pairs = as.list(pairs[c("estimate", "SE", "lower.CL", "upper.CL", "p.value")]),
  delta = lapply(c("-b / (2 * c)", "exp(e / 10) - 1", "sqrt(e) * log(b) + e^2"), delta),
  lin_hc2 = lin(), lin_cr2 = lin(clusters = Salaries$unit),
  sampling_cr2 = htz(Salaries$unit, "CR2"), sampling_hc3 = htz(seq_len(nrow(Salaries)), "CR3")
), "effects.json", digits = I(15), pretty = TRUE)
