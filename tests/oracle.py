"""The layer as a loop over tokens, with nothing from puremoe."""

import torch
from torch.nn import functional as F


def gated(f):
    return lambda pre: f(pre[: len(pre) // 2]) * pre[len(pre) // 2 :]


ACTIVATIONS = {
    "swiglu": gated(F.silu),
    "geglu": gated(F.gelu),
    "reglu": gated(F.relu),
    "relu": F.relu,
    "relu2": lambda pre: F.relu(pre) ** 2,
    "gelu": F.gelu,
    "silu": F.silu,
}


def every_operation(pre):
    """With alternating columns, and all that a formula can do."""
    a, b = pre[..., ::2], pre[..., 1::2]
    size = 1.5 + b * b
    smooth = a.tanh() * size.log() + (a / size).expm1() - size.log1p() * a.erf() + size**0.3
    rough = a.clamp(-0.7, 0.8) * b.cos() + a.abs() * size.sqrt() + torch.maximum(a, b.sin())
    return (smooth + rough + (a / 64 + 0.5).floor() * (-size).exp()) / 4


def expert(params, e, token, activation="swiglu"):
    pre = params["up"][e] @ token + (params["up_bias"][e] if "up_bias" in params else 0)
    hidden = ACTIVATIONS.get(activation, activation)(pre)
    return params["down"][e] @ hidden + (params["down_bias"][e] if "down_bias" in params else 0)


def ranked(scores):
    values = scores.tolist()
    return sorted(range(len(values)), key=lambda e: (-values[e], e))


def layer(params, x, k, activation="swiglu", *, mask=None, slots=None, before=False, chosen=None):
    """Softmax top-k. `chosen` fixes the choices, where rounding may have changed them."""
    tokens = x.reshape(-1, x.shape[-1])
    real = range(len(tokens)) if mask is None else mask.flatten().nonzero().flatten().tolist()
    probs = {t: (params["router"]["weight"] @ tokens[t]).softmax(0) for t in real}
    choices = {t: ranked(probs[t])[:k] if chosen is None else chosen[t].tolist() for t in real}
    out, queues = [token.new_zeros(len(token)) for token in tokens], {}
    for choice in range(k):
        for t in real:
            e = choices[t][choice]
            queues[e] = queues.get(e, 0) + 1
            if slots is not None and queues[e] > slots:
                continue
            weight = probs[t][e] / (probs[t][choices[t]].sum() if k > 1 else 1)
            if before:
                out[t] = out[t] + expert(params["experts"], e, weight * tokens[t], activation)
            else:
                out[t] = out[t] + weight * expert(params["experts"], e, tokens[t], activation)
    return torch.stack(out).reshape(x.shape) if out else x * 0


def grouped_matmul(rows, weight, sizes):
    owners = [e for e, size in enumerate(sizes) for _ in range(size)]
    spare = [rows.new_zeros(weight.shape[1])] * (len(rows) - len(owners))
    return torch.stack([weight[e] @ row for e, row in zip(owners, rows, strict=False)] + spare)


def soft(params, x, slots):
    """Soft MoE on one sequence."""
    logits = x @ params["router"]["weight"].T
    inputs = logits.softmax(0).T @ x
    outputs = [expert(params["experts"], i // slots, slot) for i, slot in enumerate(inputs)]
    return logits.softmax(1) @ torch.stack(outputs)
