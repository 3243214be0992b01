"""What a compiled model of transformers changes in `generate`, so that one graph serves every token."""

from typing import Any

#: A static cache is read whole for every token, so one for longer texts would cost more than graphs gain.
LEAST_TOKENS, MOST_TOKENS = 64, 2048
MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
#: The keywords under which releases of transformers pass a cache.
CACHES = ("cache", "past_key_values")


def members_for(model: Any) -> dict[str, Any]:
    """Methods that take the place of the model's own."""
    original = getattr(type(model), "_prepare_cache_for_generation", None)

    def prepare(self: Any, config: Any, inputs: dict[str, Any], mode: Any, rows: int, tokens: int) -> Any:
        config.disable_compile = True  # It would hand the compiled model to torch.compile.
        is_free = config.cache_implementation is None and all(inputs.get(name) is None for name in CACHES)
        # A cache that is returned may be continued, which a static one has no room for.
        is_private = not (config.return_dict_in_generate or getattr(config, "is_assistant", False))
        suits = getattr(self, "_can_compile_fullgraph", False) and not self.config.is_encoder_decoder
        suits = suits and not getattr(config, "prefill_chunk_size", None)  # That fixes the cache's dtype.
        if is_free and is_private and suits and mode in MODES and tokens <= MOST_TOKENS:
            config.cache_implementation = "static"
            tokens = max(1 << (tokens - 1).bit_length(), LEAST_TOKENS)
        return original(self, config, inputs, mode, rows, tokens)  # type: ignore[misc]

    return {"_prepare_cache_for_generation": prepare} if original else {}
