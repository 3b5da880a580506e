"""What each plot draws is read back from its artists, and compared with what it should show."""

import io
import itertools
import re
import sys

import numpy as np
import pytest
import torch
from matplotlib import pyplot

import puremoe as pm
from puremoe import P
from puremoe.plot.canvas import colours


@pytest.fixture(autouse=True)
def _without_a_screen():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def expert_of(colour, count):
    (expert,) = np.flatnonzero(np.isclose(colours(count), colour[:3]).all(1))
    return expert


@pytest.mark.parametrize("count", [1, 8, 20, 128])
def test_experts_have_different_colours(count):
    assert len(np.unique(colours(count), axis=0)) == count


def test_each_band_is_as_thick_as_its_experts_share(device):
    loads = [torch.tensor(load, device=device) for load in ([1, 3, 0], [0, 0, 0], [5, 0, 5])]
    ax = pm.plot.expert_load(loads, steps=[10, 20, 40])
    thickness = {}
    for band in ax.collections:
        x, y = band.get_paths()[0].vertices.T
        expert = expert_of(band.get_facecolor()[0], 3)
        thickness[expert] = [np.ptp(y[x == step]) for step in (10, 20, 40)]
    assert thickness == {0: [25, 0, 50], 1: [75, 0, 0], 2: [0, 0, 50]}


def test_one_step_still_shows():
    assert pm.plot.expert_load([[1, 3]]).get_xlim() == (0.5, 1.5)


def test_a_token_has_the_colour_of_the_best_expert_that_kept_it(device):
    experts = torch.tensor([[[2, 0], [1, 3], [0, 1], [3, 2]]], device=device)
    kept = torch.tensor([[[1, 1], [0, 1], [0, 0], [1, 1]]], device=device).bool()
    logits, mask = torch.zeros(1, 4, 4, device=device), experts[..., 0] < 3
    routing = pm.Routing(experts, kept.float(), kept, logits, mask=mask)
    ax = pm.plot.tokens(["$a^$", " b", " dropped", " pad"], routing)
    assert [expert_of(box.get_facecolor(), 4) for box in ax.patches] == [2, 3]
    assert [text.get_color() for text in ax.texts] == ["black", "black", "grey", "grey"]
    ax.figure.canvas.draw()  # The first token would be bad mathematics.


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (["ab", " cd", " ef", "\n\n", "g\th"], ["ab cd", " ef↵", "↵", "g→h"]),
        (["a", "0123456789", ""], ["a", "012345", "6789 "]),
        ("né\0\n", ["né·↵"]),
        ("né".encode(), ["n··"]),
    ],
)
def test_text_is_wrapped_and_all_of_it_shows(text, lines):
    ax = pm.plot.tokens(text, pm.TopK(1)(torch.randn(len(text), 2)), columns=6)
    rows = itertools.groupby(ax.texts, lambda text: text.get_position()[1])
    assert ["".join(text.get_text() for text in row) for _, row in rows] == lines


@pytest.mark.parametrize(
    "spec",
    [P("a"), P(None, ("c", "a")), P("b", None, "a"), P("c", "a", parts={1: 2}), P("b", "c", "a")],
    ids=repr,
)
def test_the_ranks_on_a_piece_are_those_that_shard_map_gives_it_to(spec):
    mesh, x, every = (
        pm.simulated_mesh(a=2, b=2, c=2),
        torch.arange(8**3).view(8, 8, 8),
        tuple("abc"),
    )
    held = pm.shard_map(lambda x: pm.pvary(x, every)[None], mesh, in_specs=spec, out_specs=P(every))
    ax = pm.plot.layout(x, mesh, spec)
    dims = [int(label.split()[1].strip(",")) for label in (ax.get_ylabel(), ax.get_xlabel())]
    edges = [[int(t.get_text()) for t in axis.get_ticklabels()] for axis in (ax.yaxis, ax.xaxis)]
    assert len(ax.texts) == (len(edges[0]) - 1) * (len(edges[1]) - 1) > 1
    for text in ax.texts:
        piece = x
        for dim, edge, place in zip(dims, edges, text.get_position()[::-1], strict=True):
            piece = piece.narrow(dim, edge[int(place)], edge[1])
        ranks = [rank for rank, shard in enumerate(held(x)) if torch.isin(shard, piece).any()]
        assert list(map(int, re.findall(r"\d+", text.get_text()))) == ranks


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_replicated_scalar_or_vector(shape):
    (text,) = pm.plot.layout(shape, pm.simulated_mesh(a=2), P()).texts
    assert text.get_text() == "every rank"


ROUTING, MESH = pm.TopK(1)(torch.zeros(3, 2)), pm.simulated_mesh(ep=4)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: pm.plot.expert_load(torch.ones(4)), r"shape \[4\], but must be \[steps, E\]"),
        (lambda: pm.plot.expert_load([pm.routing_stats(ROUTING)]), r"routing_stats\(...\).load"),
        (lambda: pm.plot.expert_load([[1, -1]]), "not negative"),
        (lambda: pm.plot.expert_load([[1, 1]], steps=[1, 2]), "but loads has 1 rows"),
        (lambda: pm.plot.tokens("four", ROUTING), "text has 4 tokens, and the routing has 3"),
        (lambda: pm.plot.tokens(torch.arange(3), ROUTING), "decode the ids"),
        (lambda: pm.plot.layout((6, 2), MESH, P("ep")), '6 rows, which mesh axis "ep" of size 4'),
        (lambda: pm.plot.layout((8, 2), MESH, P("dp")), 'there is no axis "dp"'),
        (lambda: pm.plot.layout({"up": torch.ones(4)}, MESH, P("ep")), "pass one tensor"),
        (lambda: pm.plot.layout([torch.ones(4)], MESH, P("ep")), "pass one tensor"),
        (lambda: pm.plot.expert_load([[1]], ax=[None, None]), "ax is a list; pass one Axes"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw()
    assert not pyplot.get_fignums()


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        pm.plot.expert_load([[1]])


@pytest.mark.parametrize("word", ["$x^$", r"$\alpha$", r"a\$b"])
def test_users_words_are_not_markup(word):
    figures = [
        pm.plot.layout([4, 2], pm.simulated_mesh(**{word: 2}), P(word)).figure,
        pm.plot.tokens([word], pm.TopK(1)(torch.zeros(1, 2))).figure,
    ]
    for figure in figures:
        with pyplot.rc_context({"svg.fonttype": "none"}):
            figure.savefig(picture := io.StringIO(), format="svg")
        assert f"{word}</text>" in picture.getvalue()
