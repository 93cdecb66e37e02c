"""Jacobians, Lipschitz constants, and the bounds of PAF and WAD, corrected where they fail."""

from jaxossl.scores.confidence import margin
from jaxossl.theory.bound import Bound
from jaxossl.theory.certify import certified_constant
from jaxossl.theory.chunks import compile_jacobians
from jaxossl.theory.constants import (
    convolution_lipschitz,
    feature_beta,
    loss_lipschitz,
    power_iteration,
    softmax_jacobian_norm,
    softmax_lipschitz,
)
from jaxossl.theory.contrastive import (
    InformationBound,
    contrastive_loss,
    information_bound,
    pointwise_information,
    positive_posterior,
)
from jaxossl.theory.jacobians import (
    confidence_gap,
    confidence_gradient,
    jacobian,
    jacobian_norm,
    local_beta,
)
from jaxossl.theory.lipschitz import (
    BetaEmp,
    LowerBounds,
    beta_emp,
    certified_beta,
    certified_lipschitz,
    empirical_lipschitz,
    head_weights,
    lipschitz_bound,
)
from jaxossl.theory.ssl_error import (
    Eq17Terms,
    Errors,
    TrainingSet,
    anchor_distance,
    anchor_loss_bound,
    eq17_terms,
    error_decomposition,
    invasion_bound,
    l2_loss,
    risk_bound,
    ssl_error_bound,
    ssl_error_split,
)
from jaxossl.theory.stability import (
    confidence_change,
    lemma1,
    perturbation_variance,
    proposition1,
    theorem1,
)
from jaxossl.theory.table import sample_table

__all__ = [
    "BetaEmp",
    "Bound",
    "Eq17Terms",
    "Errors",
    "InformationBound",
    "LowerBounds",
    "TrainingSet",
    "anchor_distance",
    "anchor_loss_bound",
    "beta_emp",
    "certified_beta",
    "certified_constant",
    "certified_lipschitz",
    "compile_jacobians",
    "confidence_change",
    "confidence_gap",
    "confidence_gradient",
    "contrastive_loss",
    "convolution_lipschitz",
    "empirical_lipschitz",
    "eq17_terms",
    "error_decomposition",
    "feature_beta",
    "head_weights",
    "information_bound",
    "invasion_bound",
    "jacobian",
    "jacobian_norm",
    "l2_loss",
    "lemma1",
    "lipschitz_bound",
    "local_beta",
    "loss_lipschitz",
    "margin",
    "perturbation_variance",
    "pointwise_information",
    "positive_posterior",
    "power_iteration",
    "proposition1",
    "risk_bound",
    "sample_table",
    "softmax_jacobian_norm",
    "softmax_lipschitz",
    "ssl_error_bound",
    "ssl_error_split",
    "theorem1",
]
