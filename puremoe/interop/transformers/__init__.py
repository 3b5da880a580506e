"""Hugging Face transformers: run its models' experts on our kernels."""

__all__ = ["register"]


def register() -> None:
    """Make ``experts_implementation="puremoe"`` a choice for every model with the experts hook.

    Routing stays in the model, and its weights are used where they lie. Call this before building
    or loading a model with that choice, or before ``model.set_experts_implementation("puremoe")``.
    """
    try:
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        raise ImportError(
            f"register: transformers 5.17 or newer is needed ({error}); "
            "pip install 'puremoe[transformers]'"
        ) from error
    from puremoe.interop.transformers.backend import run_experts

    ExpertsInterface.register("puremoe", run_experts)
