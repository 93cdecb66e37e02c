"""What the cross-check compares. Each check yields a quantity's value on both sides."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch

from jaxossl import augment
from jaxossl.crosscheck import networks as reference
from jaxossl.crosscheck import paf_reference, wad_reference
from jaxossl.crosscheck.bench import CLASSES, STEPS, VALUES, Bench, Comparison, arrays, tensor
from jaxossl.crosscheck.steps import take_steps
from jaxossl.exchange.code_bases import TEACHER, layout_of, two_layers
from jaxossl.methods.paf import Paf
from jaxossl.methods.wad import Wad
from jaxossl.models.network import Model, Network
from jaxossl.models.scaling import Standardise
from jaxossl.models.whitening import Whiten
from jaxossl.models.wideresnet import VARIANTS
from jaxossl.scores import confidence, perturbation
from jaxossl.training.weights import network_of
from jaxossl.vectors import unit

HALF = [0.5] * 3
apply = jax.jit(Model.__call__)


def networks(bench: Bench) -> Iterator[Comparison]:
    """Each network in evaluation mode, as `jaxossl import` builds it."""
    images = bench.images[bench.task.labeled]
    for variant in VARIANTS:
        net = bench.randomise(reference.WideResNet(CLASSES, bench.depth, bench.width, variant))
        layout = layout_of(variant, arrays(net))
        network = Network(layout.backbone, tuple(layout.heads.items()))
        ours = apply(bench.model(net, network, layout.renames), images)["logits"]
        theirs = net(tensor(images)).detach()
        yield f"logits, variant {variant}", ours, theirs, VALUES

    top = theirs.softmax(dim=1).amax(dim=1)
    first, second = theirs.topk(2).values.T
    yield "score: max-softmax", confidence.max_softmax_score(ours), ((1 - top) / top).log(), VALUES
    yield "score: margin", confidence.margin(ours), first - second, VALUES
    net, model, _ = _teacher(bench, 64)
    ours = unit(apply(model, images)["projection"])
    yield "embeddings, ResNet-18 teacher", ours, net(tensor(images)).detach(), VALUES


def paf(bench: Bench) -> Iterator[Comparison]:
    """The filter and the second stage, whose loss holds every term."""
    method = Paf(
        muon=False,
        batch_size=bench.batch_size,
        unlabeled_batch_size=2 * bench.batch_size,
        rate=0.03,
        weight_decay=5e-4,
        threshold=0.8,
        temperature=0.4,
        views=1,
        gamma=1.0,
        filter=True,
        statistic="instability",
        consistency_weight=1.0,
        rotation_weight=1.0,
        shared_head=False,
        space="projection",
        perturbation="jitter",
        otsu_scale="linear",
        consistency_on="labeled",
    )
    task, stage = bench.task, method.stages(bench.task)[-1]
    net = bench.randomise(paf_reference.PafNet(CLASSES, bench.depth, bench.width))
    pool = bench.images[task.pool]
    _make_half_confident(net, tensor(pool))
    renames = {"^logits": "fc", **two_layers("projection"), **two_layers("turn", "turn")}
    scaling = {"mean": [paf_reference.MEAN] * 3, "std": [paf_reference.STD] * 3}
    run = bench.begin(stage, bench.model(net, network_of(stage, task), renames, **scaling))

    views = jax.jit(lambda x: perturbation.fixed_views(augment.jitter, x, 1, mirror=True))(pool)
    with torch.no_grad():
        r = paf_reference.instability(net, tensor(pool), tensor(views))
    kept, weights = paf_reference.filter_pool(r)
    yield "score: R", np.exp(run.score(task.pool, method.detector(task))), r, VALUES
    yield "images that the filter keeps", run.memory["kept"][task.pool], kept, 0
    yield "weights of pool images", run.memory["stability"][task.pool], weights, VALUES

    def loss(views: Any, of: Any) -> Any:
        return paf_reference.loss(net, views, of("labeled", "labels"), of("kept", "stability"))

    yield from take_steps(bench, stage, run, renames, net, loss, paf_reference.updates, STEPS)


def wad_teacher(bench: Bench) -> Iterator[Comparison]:
    """SimCLR during its warm-up, at 100 steps an epoch."""
    net, model, renames = _teacher(bench, bench.teacher_width)
    stage = replace(_wad(bench).stages(bench.task)[0], backbone=model.network.backbone)

    def loss(views: Any, of: Any) -> Any:
        return wad_reference.teacher_loss(net, views)

    run, updates = bench.begin(stage, model), wad_reference.teacher_updates
    yield from take_steps(
        bench, stage, run, renames, net, loss, updates, 100 * wad_reference.EPOCHS
    )


def wad_student(bench: Bench) -> Iterator[Comparison]:
    """Pseudo-labels, one promotion, and two short rounds, between which Adam restarts."""
    task, images, pool = bench.task, tensor(bench.images), bench.task.pool
    stage = replace(_wad(bench).stages(task)[-1], scaling=Whiten(noise=0.0))
    teacher, our_teacher, _ = _teacher(bench, bench.teacher_width)
    exact = tensor(bench.pixels / 255)  # in float64, as our ZCA is fitted
    net = bench.randomise(wad_reference.Student(CLASSES, bench.depth, bench.width, exact))
    renames = {"^logits": "fc"}
    model = bench.model(net, network_of(stage, task), renames, **Whiten().fit(bench.pixels))
    run = bench.begin(stage, model, teacher=our_teacher)

    labels = torch.tensor(task.labels)
    with torch.no_grad():
        z, logits = teacher(images), net(images[pool])
    guesses, weights = wad_reference.pseudo_labels(z, z[task.labeled], labels[task.labeled])
    yield "logits, after ZCA", run.scan(pool)["logits"], logits, VALUES
    yield "pseudo-labels", run.memory["guesses"][pool], guesses[pool], 0
    yield "score: weight p − q", run.memory["weights"][pool], weights[pool], VALUES

    assert stage.refresh is not None
    stage.refresh(run := replace(run, index=1))
    moved = pool[wad_reference.promoted(logits, guesses[pool], after_round=1)]
    labels[moved] = guesses[moved]
    yield "labels after a promotion", run.memory["labels"], labels, 0
    _, weights = wad_reference.pseudo_labels(z, z[labels >= 0], labels[labels >= 0])
    yield "weights after a promotion", run.memory["weights"], weights * (labels < 0), VALUES

    def loss(views: Any, of: Any) -> Any:
        targets = of("labeled", "labels"), of("remaining", "guesses"), of("remaining", "weights")
        return wad_reference.student_loss(net, views, *targets)

    steps, updates = (wad_reference.DECAY_ROUNDS + 1) * STEPS // 2, wad_reference.student_updates
    yield from take_steps(bench, stage, run, renames, net, loss, updates, steps)


def _wad(bench: Bench) -> Wad:
    return Wad(
        teacher_loss="simclr",
        teacher_epochs=700,
        temperature=0.5,
        alpha=0.1,
        decay_rounds=5,
        embed="plain",
        batch_size=2 * bench.batch_size,
        muon=False,
        views="paper",
        whiten=True,
        average=0.0,
    )


def _teacher(bench: Bench, width: int) -> tuple[Any, Model, Any]:
    net = bench.randomise(reference.Teacher(width))
    layout = layout_of(TEACHER, arrays(net))
    network = Network(layout.backbone, tuple(layout.heads.items()), Standardise())
    return net, bench.model(net, network, layout.renames, mean=HALF, std=HALF), layout.renames


@torch.no_grad()
def _make_half_confident(net: Any, images: torch.Tensor) -> None:
    """With random weights no image passes PAF's threshold, and its last term would be 0."""
    features = net.features(images)
    net.fc.bias.copy_(-net.fc.weight @ features.mean(dim=0))
    while net.fc(features).softmax(dim=1).amax(dim=1).median() < paf_reference.THRESHOLD:
        net.fc.weight *= 1.2
        net.fc.bias *= 1.2
