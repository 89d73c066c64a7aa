# Writes inference.json, the values that tests/inference compares with. Run it from this directory.
suppressMessages({
  library(sandwich); library(clubSandwich); library(car); library(nlme); library(jsonlite)
})
data("Grunfeld", "Produc", package = "plm")
data("PetersenCL", package = "sandwich")
data("Prestige", package = "carData")

standard_errors <- function(v) unname(sqrt(diag(v)))
table_of <- function(fit, cluster, type) {
  result <- coef_test(fit, vcovCR(fit, cluster, type), test = "Satterthwaite")
  list(se = result$SE, df = result$df_Satt, p = result$p_Satt)
}
htz <- function(fit, cluster, type, rows, values = rep(0, nrow(rows))) {
  # Moving the estimates tests other values than zero, and leaves the covariance as it is.
  v <- vcovCR(fit, cluster, type)
  fit$coefficients <- coef(fit) - drop(t(rows) %*% solve(rows %*% t(rows), values))
  result <- Wald_test(fit, rows, v, test = "HTZ")
  c(result$Fstat, result$df_num, result$df_denom, result$p_val)
}
scaled <- function(fit) {
  root <- sqrt(weights(fit))
  lm(I(root * model.response(model.frame(fit))) ~ 0 + I(root * model.matrix(fit)))
}
clustered <- function(fit, cluster) list(
  CR1 = standard_errors(vcovCL(fit, cluster, type = "HC1")),
  CR2 = table_of(fit, cluster, "CR2"),
  CR3 = standard_errors(vcovCR(fit, cluster, "CR3"))
)

produc <- lm(log(gsp) ~ log(pcap) + log(pc) + log(emp) + unemp, Produc)
within <- update(produc, . ~ . + state + factor(year))
# CR3 in clubSandwich takes a plain inverse, so the states' dummies are absorbed for it first.
demeaned <- function(v) v - ave(v, Produc$state)
columns <- apply(model.matrix(update(produc, . ~ . + factor(year)))[, -1], 2, demeaned)
absorbed <- lm(demeaned(log(Produc$gsp)) ~ 0 + columns)
grunfeld <- lm(inv ~ value + capital, Grunfeld)
petersen <- lm(y ~ x, PetersenCL)
prestige <- lm(prestige ~ education + log(income) + type + women, Prestige)
crossed <- lm(prestige ~ education * type + log(income), Prestige)
weighted <- lm(prestige ~ education + log(income) + type, Prestige, weights = census)
nile <- data.frame(time = 1871:1970, value = as.numeric(Nile))
river <- lm(value ~ time, nile)
two <- rbind(c(0, 1, -1, 0, 0), c(0, 0, 0, 0, 1))
three <- diag(6)[4:6, ]
each <- seq_len(nobs(prestige))

plain_test <- function(v) {
  linearHypothesis(produc, two, c(0, -0.01), vcov. = v, test = "F")$F[2]
}
ar1 <- function(data) {
  fit <- gls(value ~ time, data, correlation = corAR1(form = ~time),
             control = glsControl(tolerance = 1e-12, msTol = 1e-14, opt = "optim"))
  rho <- unname(coef(fit$modelStruct$corStruct, unconstrained = FALSE))
  fixed <- corAR1(rho, form = ~time, fixed = TRUE)
  list(rho = rho, coef = unname(coef(fit)), se = standard_errors(vcov(fit)), sigma = fit$sigma,
       loglik = as.numeric(logLik(gls(value ~ time, data, correlation = fixed, method = "ML"))))
}
type_two <- Anova(crossed)

writeLines(toJSON(list(
  produc_by_region = clustered(produc, Produc$region),
  produc_by_state = clustered(produc, Produc$state),
  produc_weighted = clustered(scaled(update(produc, weights = emp)), Produc$region),
  produc_within = c(
    rapply(clustered(within, Produc$state)[1:2], function(v) v[2:5], how = "list"),
    list(CR3 = standard_errors(vcovCR(absorbed, Produc$state, "CR3"))[1:4])
  ),
  grunfeld = clustered(grunfeld, Grunfeld$firm),
  two_way = unname(vcovCL(petersen, ~ firm + year, type = "HC1")),
  newey_west = lapply(c(0, 4, 12), function(lag) {
    unname(NeweyWest(river, lag, prewhite = FALSE, adjust = TRUE))
  }),
  driscoll_kraay = standard_errors(vcovPL(produc, cluster = ~state, order.by = ~year, lag = 3)),
  joint = list(
    CR2 = htz(produc, Produc$region, "CR2", two, c(0, -0.01)),
    CR2_by_state = htz(produc, Produc$state, "CR2", diag(5)[2:5, ]),
    CR2_within = htz(within, Produc$state, "CR2", diag(length(coef(within)))[2:4, ]),
    CR1 = plain_test(vcovCL(produc, Produc$region, type = "HC1")),
    classical = plain_test(vcov(produc)),
    HC2 = htz(prestige, each, "CR2", three),
    HC3 = htz(prestige, each, "CR3", three),
    HC3_weighted = htz(scaled(weighted), each, "CR3", diag(5)[4:5, ])
  ),
  anova = list(term = head(rownames(type_two), -1), F = head(type_two$`F value`, -1),
               p = head(type_two$`Pr(>F)`, -1)),
  influence = list(
    studentized = unname(rstudent(weighted))[1:12],
    cooks_distance = unname(cooks.distance(weighted))[1:12],
    dfbetas = unname(dfbetas(weighted))[1:12, ],
    vif = unname(vif(weighted))
  ),
  ar1 = ar1(nile),
  ar1_with_gaps = ar1(nile[nile$time %% 7 != 0, ])
), digits = NA, auto_unbox = TRUE, pretty = TRUE), "inference.json")
