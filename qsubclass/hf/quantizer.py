from qsubclass.integrations.transformers_quantizer import QSubclassConfig, QSubclassQuantizer  # noqa: F401
