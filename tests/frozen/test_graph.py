import numpy as np

from jaxossl.scores.graph import Graph, graph_scores


def sphere(rng, count):
    x = rng.normal(size=(count, 5))
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def test_graph_scores_match_the_definition_image_by_image():
    rng = np.random.default_rng(0)
    labeled, pool, labels = sphere(rng, 9), sphere(rng, 30), np.arange(9) % 3
    points = np.concatenate([labeled, pool]) - pool.mean(0)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    a = np.zeros((39, 30))
    for i in range(39):
        cosines = {j: points[i] @ points[9 + j] for j in range(30) if 9 + j != i}
        for j in sorted(cosines, key=cosines.get)[-10:]:
            a[i, j] = np.exp(10 * cosines[j])
        a[i] /= a[i].sum()
    w = (a[9:] + a[9:].T) / 2
    root = np.diag(w.sum(1) ** -0.5)
    k = a @ np.linalg.solve(np.eye(30) - 0.8 * root @ w @ root, a.T)
    means = [
        [np.mean([k[i, j] for j in range(9) if labels[j] == c and j != i]) for c in range(3)]
        for i in range(39)
    ]
    actual = np.concatenate(graph_scores(labeled, labels, pool))
    np.testing.assert_allclose(actual, -np.log(0.001 / 30 + np.max(means, axis=1)), rtol=1e-8)


def test_a_hidden_label_counts_as_if_the_image_were_absent():
    rng = np.random.default_rng(0)
    labeled, pool, labels = sphere(rng, 9), sphere(rng, 1100), np.arange(9) % 3
    hidden = Graph.of(labeled, pool).scores(np.array([-1, *labels[1:]]))
    absent = Graph.of(labeled[1:], pool).scores(labels[1:])
    np.testing.assert_allclose(np.concatenate(hidden)[1:], np.concatenate(absent))
