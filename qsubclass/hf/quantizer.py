from qsubclass.integrations.transformers import QSubclassConfig, QSubclassQuantizer  # noqa: F401
