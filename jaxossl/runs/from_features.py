"""Carries out a plan on frozen features, or on the user's own embeddings."""

import time
from dataclasses import replace

from jaxossl.calibration.blank import BlankFeatures, blank_examples
from jaxossl.data import open_source
from jaxossl.evaluation.scored import Comparison, Findings
from jaxossl.frozen.embedding import embed_source
from jaxossl.models.network import Model, Network, Unchanged
from jaxossl.models.pretrained import Pretrained
from jaxossl.predictor import Predictor
from jaxossl.runs.inputs import Inputs
from jaxossl.runs.plan import Plan

LARGEST_EXAMPLE = 600  # pixels; larger noise shrinks to a flat grey


def fit_features(plan: Plan) -> tuple[Predictor, Findings]:
    from jaxossl.frozen import fit_frozen  # it imports scikit-learn, which is slow to load

    inputs, began = plan.inputs, time.monotonic()
    used = slice(None if plan.method.uses_pool else 0)
    pool, declared, blank_share = inputs.pool.images[used], inputs.declared_unknown[used], 0.0
    blank_filter = _blank_filter(inputs, inputs.pretrained) if inputs.pretrained else None
    if blank_filter is not None and (blank := blank_filter(None, pool)).any():
        pool, declared, blank_share = pool[~blank], declared[~blank], float(blank.mean())
    seed, classes = plan.config.seed, inputs.split.classes
    fit = fit_frozen(
        inputs.labeled.images, inputs.labels, pool, declared, seed, class_names=classes
    )
    network = Network(Unchanged(), (("logits", fit.head),))
    on_features = Predictor(
        model=Model(network, {"params": {"logits": fit.head_params}}),
        detector=fit.detector,
        classes=classes,
        input_shape=inputs.labeled.images.shape[1:],
        format=None,
        mirror=False,
        cutoff=fit.cutoff,
        calibration=fit.calibration,
        blank_filter=blank_filter,
    )

    # The cross-fitted outputs stand in, as the final classifier has seen every label.
    labeled = replace(
        on_features.score(inputs.labeled),
        logits=fit.labeled_logits,
        unknown_score=fit.labeled_scores,
    )
    comparison, count = None, fit.held_out_count
    if len(pool) and fit.held_out_accuracy is not None and fit.labels_only_accuracy is not None:
        comparison = Comparison(
            on="cross-fitted labels",
            count=count,
            with_pool=fit.held_out_accuracy,
            labels_only=fit.labels_only_accuracy,
        )
    findings = Findings(
        method=plan.config.method,
        backbone=inputs.backbone.name,
        labeled=labeled,
        pool=inputs.with_pool_truth(on_features.score(inputs.pool)),
        test=None if inputs.test is None else on_features.score(inputs.test),
        declared_unknown=inputs.declared_unknown,
        cutoff=fit.cutoff,
        share=fit.share.with_blanks(blank_share) if len(pool) and count else None,
        held_out_accuracy=fit.held_out_accuracy,
        held_out_count=count,
        comparison=comparison,
        steps=0,
        seconds=time.monotonic() - began,
        notes=tuple(fit.notes),
    )
    pretrained = inputs.pretrained
    return _on_images(on_features, pretrained) if pretrained else on_features, findings


def _blank_filter(inputs: Inputs, pretrained: Pretrained) -> BlankFeatures:
    """Noise looks otherwise at every size, so the examples have about the labeled images' size."""
    side = min(inputs.split.labeled.native_format().size, LARGEST_EXAMPLE)
    in_8_bits = replace(pretrained, format=replace(pretrained.format, levels=None))
    examples = embed_source(open_source(blank_examples(side), labeled=False), in_8_bits).images
    return BlankFeatures.fit(examples, inputs.labeled.images, inputs.labels)


def _on_images(on_features: Predictor, pretrained: Pretrained) -> Predictor:
    """The same predictor behind the backbone that made its features."""
    head, body, format = on_features.model, pretrained.model(), pretrained.format
    params = {**body.variables["params"], **head.variables["params"]}
    network = body.network.clone(heads=head.network.heads)
    model = Model(network, {**body.variables, "params": params})
    return replace(on_features, model=model, input_shape=format.shape, format=format)
