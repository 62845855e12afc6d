"""Building a model: joining an encoder to a head, and keeping the config in step with both."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..backbones import inspection
from ..backbones.batch_norm import batch_norms
from ..backbones.embedding_steps import Dense
from ..backbones.int8_weights import Int8Linear
from ..heads.head import MixedRadixClassificationHead
from ..heads.state import IndexState
from .config import MixedRadixConfig
from .encoder import Encoder
from .hub_kernels import BackboneKernels
from .keywords import Options, split_options
from .token_embedding import DigitEmbedding, TiedEmbedding
from .wrappers import unwrapped


class EncoderWithHead(Encoder, BackboneKernels):
    """A model's modules, and how they are built. `MixedRadixNetwork` adds the forward pass."""

    config_class = MixedRadixConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    _no_split_modules = ["MixedRadixClassificationHead", "TokenNgrams"]  # noqa: RUF012

    task: ClassVar[str]
    """The pipeline's name."""

    classifier: MixedRadixClassificationHead
    """The head, under a name that PEFT trains and saves. PEFT replaces it by a wrapper; see `head`."""
    names_check: Tensor
    """A digest of the label names, which are saved in another file, so that a mismatch shows on loading."""
    head_is_stored: bool
    """Whether the checkpoint that `name_or_path` names holds the head's weights."""

    def __init__(self, config: MixedRadixConfig, backbone: PreTrainedModel | None = None) -> None:
        backbone_config = config.backbone_config
        if backbone_config is None:
            raise ValueError("the config has no backbone_config; use from_pretrained or from_backbone")
        config.check()
        attention = backbone_config._attn_implementation
        super().__init__(config)
        backbone_config._attn_implementation = attention  # The base class overwrites it with the wrapper's.

        root = backbone
        if root is None:
            root = inspection.build_backbone(backbone_config, config.backbone_class)
        config.backbone_config = root.config
        config.backbone_class = type(root).__name__
        output_layer = self._attach_backbone(root)

        last_weight = next(weight for weight in reversed(list(root.parameters())) if weight.is_floating_point())
        head = self._attach_head(like=last_weight)
        if config.dense_layers:
            layers = [Dense(**arguments) for arguments in config.dense_layers]
            self.dense = nn.Sequential(*layers).to(head.device, last_weight.dtype)
        if config.ngrams:
            self._attach_ngrams(head.device, last_weight.dtype)
        config.adopt(head.plan.options)
        self._start_label_counts()
        self.register_buffer("names_check", torch.tensor(config.names_check, device=head.device))

        self.head_is_stored = output_layer is not None and not config.vocabulary
        if output_layer is not None:
            # Without a live backbone, the weights load later.
            head.adopt(output_layer if backbone is not None and self.head_is_stored else None)
        if config.vocabulary or config.embedding_reads_head:
            self.tie_vocabulary()
        self._record_embedding()
        if config.tied_embedding:
            self._tied_weights_keys = {"classifier.scorer.rows.weight": f"backbone.{config.tied_embedding}"}

        self.post_init()
        self.freeze_unused()
        self.training = root.training
        head.train(root.training)

    def tie_vocabulary(self) -> None:
        """Make the backbone's input embedding read the head's table of digits."""
        embedding = cast(TiedEmbedding, self.backbone.get_input_embeddings())
        embedding.tie(self.head.tree.rows)

    def untie_flat_table(self) -> None:
        """Forget the ties between the head's rows and the backbone's weights, once a compressed table is both."""
        self.config.tied_embedding = None
        self._tied_weights_keys = {}
        self.all_tied_weights_keys = self.get_expanded_tied_weights_keys(all_submodels=True)

    def _record_embedding(self) -> None:
        """Say in the config what has taken the place of the backbone's input embedding and layers, if anything has."""
        config = self.config
        replacements = [module for module in self.backbone.modules() if isinstance(module, TiedEmbedding)]
        own_sizes = [module.table.sizes for module in replacements if isinstance(module, DigitEmbedding)]
        config.embedding_digit_sizes = own_sizes[0] if own_sizes else None
        config.int8_layers = any(isinstance(module, Int8Linear) for module in self.backbone.modules())
        config.embedding_reads_head = bool(replacements) and not own_sizes
        if config.embedding_reads_head and not config.output_layer:
            raise ValueError(
                "this backbone's token table belongs to a language model's head, so it takes no other head"
            )
        if replacements:
            config.embedding_scale = replacements[0].scale

    def _attach_head(self, like: Tensor) -> MixedRadixClassificationHead:
        """Set `classifier` to a new head with the device and dtype of the weight `like`, and return it."""
        config = self.config
        if config.num_classes is None:
            raise ValueError("the labels are unknown; pass label_names=, id2label=, num_labels= or label_shape=")
        head = MixedRadixClassificationHead(config.head_input_size, config.num_labels, **config.head_options())
        if head.plan.multi_label and self.is_per_position:
            raise ValueError("multi-label is for a whole text, image or recording, but this model labels each position")
        # For label sets, the stock Trainer's `num_items_in_batch` would count labels, and not examples.
        self.accepts_loss_kwargs = not head.plan.multi_label

        self.classifier = head.to(device=None if like.is_meta else like.device, dtype=like.dtype)
        if like.dtype != torch.float32 and not head.status.is_meta:  # A second rounding would look like training.
            head.scorer.state.declare(IndexState.ABSENT, is_trained=False)
        return head

    def _start_label_counts(self) -> None:
        """Have a head that learns from label texts count each label's examples. A saved config says if it did."""
        is_being_loaded = self.head.status.is_meta
        if self.reads_label_texts and not is_being_loaded:
            self.config.counts_labels = True
        if self.config.counts_labels:
            self.head.keep_counts()

    @classmethod
    def from_backbone(cls, backbone: PreTrainedModel, **options: Any) -> Self:
        """Put a new head on a live model, whose weights are used as they are, not copied.

        Args:
            **options: `MixedRadixConfig`'s, and the head's `class_weights` and `axis_weights`.
        """
        if not isinstance(backbone, PreTrainedModel):
            raise ValueError(
                f"backbone is a {type(backbone).__name__}, but must be a Transformers model; "
                "for any other module use MixedRadixClassificationHead"
            )
        settings, loss_weights, unknown = split_options(options)
        if unknown:
            raise TypeError(f"from_backbone got unexpected keyword arguments: {', '.join(unknown)}")
        source = backbone
        backbone, implied_settings = cls.prepare_backbone(backbone, settings)
        # A folder's path says nothing to those who download the model, and is private.
        base_model_name = None if Path(str(backbone.name_or_path)).exists() else backbone.name_or_path
        settings = {"base_model_name": base_model_name, **implied_settings, **settings}
        config = MixedRadixConfig(backbone_config=backbone.config, **settings)

        model = cls(config, backbone)
        model.name_or_path = config.name_or_path = backbone.name_or_path
        model.inherit_kernels(source)
        model.choose_batch_norm()
        model.set_loss_weights(loss_weights)
        return model

    @classmethod
    def prepare_backbone(cls, model: PreTrainedModel, settings: Mapping[str, Any]) -> tuple[PreTrainedModel, Options]:
        """Return the part of a live model to build on, and the settings that follow from it."""
        if settings.get("output_layer"):
            return model, {}
        body = model.base_model
        if isinstance(body, PreTrainedModel) and inspection.takes_input(body):
            return body, {}
        return model, {}

    def set_loss_weights(self, loss_weights: Mapping[str, object]) -> None:
        """Give the head its `class_weights` or `axis_weights`, by name."""
        for name, weights in loss_weights.items():
            setattr(self.head, name, weights)

    def choose_batch_norm(self) -> None:
        """Give `freeze_batch_norm` its default, which depends on the weights and so must follow loading."""
        if self.config.freeze_batch_norm is None and batch_norms(self.backbone):
            starts_from_features = self.head.plan.has_rows and not self.head.adopted
            self.config.freeze_batch_norm = starts_from_features and inspection.is_pretrained(self.backbone)
        if self.config.freeze_batch_norm:
            self.train(self.training)

    @property
    def head(self) -> MixedRadixClassificationHead:
        """The head in use: `classifier`, or the copy that PEFT trains in its place."""
        return unwrapped(self.classifier, MixedRadixClassificationHead.topk)

    @property
    def reads_label_texts(self) -> bool:
        """Whether the model learns from its labels' texts. Any other only keeps them, for display."""
        options = self.head.plan.options
        labels_whole_texts = self.task == "text-classification" and not self.is_per_position
        return options.kind == "tree" and options.normalize and labels_whole_texts and bool(self.config.code_book.texts)

    def sync_config(self) -> None:
        """Copy into the config what may have been changed on the modules."""
        config = self.config
        head = self.head
        if config.num_labels != head.num_labels:
            raise ValueError(f"the config now has {config.num_labels} labels, but the head has {head.num_labels}")
        if not self.names_check.is_meta:
            self.names_check.fill_(config.names_check)
        if self.reads_label_texts and not config.counts_labels:  # It was given its texts after it was built.
            config.counts_labels = True
            head.keep_counts(1 if head.is_trained else 0)
        config.ngram_sizes = self.ngrams.sizes if self.ngrams else None
        self._record_embedding()
        config.quantized = head.plan.options.quantized
        config.digit_sizes = head.plan.options.digit_sizes
        config.hard_negatives = head.plan.options.hard_negatives
        config.beam_width = head.chosen_beam
        config.label_smoothing = head.label_smoothing

    # The rest override how Transformers initialises and ties weights.

    def init_weights(self) -> None:
        """Only tie weights. The backbone and the head initialise themselves, and a live backbone must not be reset."""
        self.tie_weights(recompute_mapping=False)

    def initialize_weights(self) -> None:
        """Have the backbone fill its unsaved buffers: under a plugin's model, the loader would skip some of them."""
        if isinstance(self.backbone, PreTrainedModel):
            self.backbone.initialize_weights()
        super().initialize_weights()

    def _init_weights(self, module: nn.Module) -> None:
        """Do nothing: a checkpoint that lacks one of the head's tensors is refused."""

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        """Return the head's ties as declared: the stock method drops them unless the config ties word embeddings."""
        if all_submodels:
            return super().get_expanded_tied_weights_keys(all_submodels=True)
        return dict(self._tied_weights_keys or {})
