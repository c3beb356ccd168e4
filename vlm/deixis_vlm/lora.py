"""Low-rank adaptation (LoRA) of transformer blocks through peft, including their stacked experts."""

from collections.abc import Callable, Iterable

from torch import nn

from deixis_core.nn.moe import Experts


def add_lora_adapters(blocks: Iterable[nn.Module], rank: int, alpha: int) -> Callable[[], object]:
    """Freeze `blocks` and add adapters to them in place. Return a function that merges them into the weights."""
    from peft import LoraConfig, LoraModel

    block_list = nn.ModuleList(blocks).requires_grad_(False)
    modules = dict(block_list.named_modules())
    linears = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
    # peft's `all-linear` would miss the experts, which are 3-D parameters and not modules.
    stacks = [f"{name}.{part}" for name, m in modules.items() if isinstance(m, Experts) for part in ("up", "down")]
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=linears, target_parameters=stacks)
    tuner = LoraModel(block_list, config, "default")
    # peft only warns about a name that it could not adapt.
    adapter_count = sum(parameter.requires_grad for parameter in block_list.parameters())
    if adapter_count != 2 * (len(linears) + len(stacks)):
        raise RuntimeError(f"peft made {adapter_count} tensors for {len(linears)} layers and {len(stacks)} stacks")
    return tuner.merge_and_unload
