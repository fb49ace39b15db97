"""Import this, and transformers' own calls keep the weights of our folders packed.

    import qsubclass.integrations.transformers
    model = AutoModel.from_pretrained(folder)  # or pipeline(...), or SentenceTransformer(...)

Without it, transformers unpacks a compressed-tensors folder, and needs other packages for the rest.
"""

from transformers import PreTrainedModel
from wrapt import wrap_function_wrapper

from qsubclass.integrations import transformers_loading
from qsubclass.integrations.transformers_quantizer import QSubclassConfig, QSubclassQuantizer

__all__ = ["QSubclassConfig", "QSubclassQuantizer"]

wrap_function_wrapper(PreTrainedModel, "from_pretrained", transformers_loading.load_packed)
