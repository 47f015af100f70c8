"""The exceptions that vcllm-comm raises."""


class ConfigError(ValueError):
    """A setting is unknown or invalid, or differs between ranks."""


class PacketError(ValueError):
    """Bytes are truncated, corrupt, or not a packet that this version reads."""


class StateError(ValueError):
    """Saved state does not belong to this model or rank."""


class EngineError(RuntimeError):
    """A video engine is unavailable or has failed."""


class ExchangeError(RuntimeError):
    """A collective did not complete, so no rank may use its result."""
