"""Text as a `Task`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from growable.checkpoint.store import Arrays, Record
from growable.errors import Refused
from growable.migrations.pickles import restore_pickled_fields
from growable.model.architecture import READOUT, Architecture, EmbeddingSpec, get_bias_key
from growable.model.state import ModelState
from growable.paths import RunPaths
from growable.policy.parser import PolicyDocument
from growable.surgery.edits import Edit
from growable.surgery.operations import reshape_state
from growable.surgery.remap import NEW_NODE, WEIGHT_ROLES
from growable.tasks.text import appending
from growable.tasks.text.corpus import Corpus
from growable.tasks.text.dataloader import BatchSampler, create_sampler
from growable.tasks.text.generation import generate_preview, generate_unprimed_text
from growable.tasks.text.head import EMBEDDING_KEY
from growable.tasks.text.loader import get_corpus_source, get_text_policy, load_corpus, select_ngrams
from growable.tasks.text.model import ItemList, TextContext, TextModel, create_stream_blocks
from growable.tasks.text.ngrams import NGRAM_EMBEDDING_KEY, NGramTable, hash_ngrams
from growable.tasks.text.redaction import redact_sample
from growable.tasks.text.schema import TextPolicy
from growable.tasks.text.spec import SPEC
from growable.tasks.text.split import Holdout
from growable.tasks.text.tokenizer import END_OF_LINE, extend_vocabulary
from growable.training.evaluation import compute_mean_loss
from growable.training.state import TrainingState
from growable.training.task import Batch, DataCursor, PreviousData
from growable.training.task_spec import QUICK_EVALUATION_SIZE, TrainingSpec

NEW_TOKEN_LOGIT_OFFSET = 8.0  # how far a new character's logit starts below the mean logit
LARGE_VOCABULARY_SIZE = 256  # beyond which embeddings are wider
LARGE_NGRAM_COUNT = 4096  # likewise
PASSAGE_WARMUP_LENGTH = 64


@dataclass(frozen=True, eq=False)
class TextTask(TextContext):
    name: ClassVar[str] = "text"
    spec: ClassVar[TrainingSpec] = SPEC

    embedding_size: int = 0
    # The corpus and the setting that `ngrams` was selected for. With None, only `phrases: true` selects any.
    ngram_source: str | None = None

    __setstate__ = restore_pickled_fields

    @property
    def io_architecture(self) -> Architecture:
        # N-gram embeddings start at zero, and take effect sooner beside small character embeddings.
        embeddings = [EmbeddingSpec(EMBEDDING_KEY, len(self.vocabulary), 0.25 if self.ngrams else 1.0)]
        if self.ngrams:
            embeddings.append(EmbeddingSpec(NGRAM_EMBEDDING_KEY, len(self.ngrams.ids), 0.0, sparse=True))
        return Architecture.create_empty(self.embedding_size, len(self.vocabulary), embeddings)

    def get_passage(self, size: int, spread: bool, sample_from: ModelState | None = None) -> tuple[str, Batch]:
        if sample_from is None:
            text = self.sample_text(self.validation, size) if spread else self.validation[:size]
        else:
            text = redact_sample(self, generate_unprimed_text(TextModel(self, sample_from), size), "") or END_OF_LINE
        if not self.lines:
            [block] = create_stream_blocks(
                self.warmup_ids if sample_from is None else self.encode_text(END_OF_LINE),
                self.encode_text(text + END_OF_LINE),
                len(text) + 1,
                PASSAGE_WARMUP_LENGTH,
            )
            loss_mask = np.arange(len(block.loss_mask))[:, None] > PASSAGE_WARMUP_LENGTH
            return text, self.create_batch(block._replace(loss_mask=loss_mask))
        text = text[:-1] + END_OF_LINE
        items = ItemList(self.encode_text(text + END_OF_LINE))
        block = items.create_block(np.arange(len(items.starts) - 1))
        # A label belongs to the timestep that reads it, which is one after the timestep that predicts it.
        ids = np.pad(block.ids, ((0, 1), (0, 0)))
        loss_mask = np.pad(block.loss_mask, ((1, 0), (0, 0)))
        return text, self.create_batch(block._replace(ids=ids, loss_mask=loss_mask))

    def redact(self, sample: str) -> str:
        return redact_sample(self, sample, "[…]")

    def initialize_readout(self, network: ModelState, previous: Self | None = None) -> None:
        """Set the readout's bias to the characters' log frequencies."""
        logits = np.log(np.bincount(self.encode_text(self.excerpt), minlength=len(self.vocabulary)) + 0.5)
        known_count = len(previous.vocabulary) if previous else 0
        bias = torch.from_numpy(logits - logits[: known_count or None].mean())[known_count:].float().to(network.device)
        if previous:  # `adapt_network` has left the new characters this far below the mean
            bias += NEW_TOKEN_LOGIT_OFFSET
        for weights in _list_weight_groups(network):
            weights[get_bias_key(READOUT)][known_count:] += bias

    def adapt_network(self, network: ModelState, previous: Self, seed: int) -> tuple[ModelState, list[Edit]]:
        old_size = len(previous.vocabulary)
        source_rows = previous.ngrams.find_rows(hash_ngrams(self.ngrams.ids))
        kept_count = int(source_rows.count_nonzero())
        added_count = len(self.ngrams) - kept_count
        removed_count = len(previous.ngrams) - kept_count
        source_rows[1:][source_rows[1:] == 0] = NEW_NODE
        if removed_count:
            network = previous._fold_removed_ngrams(network, source_rows)
        source_indices = {NGRAM_EMBEDDING_KEY: source_rows} if self.ngrams and previous.ngrams else {}
        architecture = network.architecture.replace_task_axes(self.io_architecture)
        network = reshape_state(network, architecture, lambda _: [], seed, source_indices)[0]
        for weights in _list_weight_groups(network):
            for key, spec in network.architecture.parameter_specs.items():
                if spec.consumer.name == READOUT:  # so that a new character takes almost no probability from the others
                    offset = NEW_TOKEN_LOGIT_OFFSET if spec.producer is None else 0
                    weights[key][old_size:] = weights[key][:old_size].mean(0) - offset

        edits = []
        if len(self.vocabulary) > old_size:
            edits.append(Edit("vocabulary", f"grow the vocabulary from {old_size} to {len(self.vocabulary)}"))
        if removed_count:
            edits.append(Edit("phrases", f"remove {removed_count:,} phrases", exact=False))
        if added_count:
            edits.append(Edit("phrases", f"add {added_count:,} phrases"))
        return network, edits

    def _fold_removed_ngrams(self, network: ModelState, kept_rows: Tensor) -> ModelState:
        """Return a copy in which each character's embedding absorbs the mean of the n-gram embeddings that it loses."""
        network = network.copy()
        inputs = self.ngrams.build_inputs(torch.from_numpy(self.encode_text(self.excerpt)).long())
        ids = inputs[:, 0].to(network.device)
        removed_rows = (inputs[:, 1:] * ~torch.isin(inputs[:, 1:], kept_rows)).to(network.device)
        for weights in _list_weight_groups(network):
            removed_sums = F.embedding_bag(removed_rows, weights[NGRAM_EMBEDDING_KEY], mode="sum")
            weights[EMBEDDING_KEY].index_add_(0, ids, removed_sums / ids.bincount()[ids, None])
        return network

    def format_preview(self, network: ModelState, precision: str) -> str:
        return generate_preview(TextModel(self, network, precision))

    def to_source_task(self) -> Self:
        return replace(
            self,
            holdout=Holdout(self.sample_text(self.validation, 2 * QUICK_EVALUATION_SIZE)),
            excerpt=self.excerpt[-1024:],
            item_hashes=self.item_hashes[:0],
            ngrams=NGramTable.create_empty(),
        )

    def compute_loss_on(self, source: Self, network: ModelState) -> float:
        source = source.to_source_task()
        encoder = replace(self, lines=source.lines, excerpt=source.excerpt)
        batches = encoder.create_batches(source.validation, None, 768, 64)
        return compute_mean_loss(self, network.to_functional_model(), batches)

    def pack(self) -> tuple[Record, Arrays]:
        holdout = self.holdout
        record = {
            "lines": self.lines,
            "holdout": {"stride": holdout.stride, "source": holdout.source, "by_line": holdout.by_line},
            "phrases": {"slots": self.ngrams.slot_count, "counted": self.ngram_source},
        }
        texts = {
            "vocabulary": self.vocabulary,
            "validation": holdout.validation,
            "excerpt": self.excerpt,
            "reserve": holdout.reserve,
        }
        arrays: Arrays = {f"texts/{name}": np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}
        return record, arrays | {"known": self.item_hashes, "read": holdout.seen_hashes, "phrases": self.ngrams.ids}

    @classmethod
    def unpack(cls, record: Record, arrays: Arrays) -> Self:
        vocabulary, validation, excerpt, reserve = (
            arrays.pop(f"texts/{name}").tobytes().decode()
            for name in ("vocabulary", "validation", "excerpt", "reserve")
        )
        return cls(
            vocabulary,
            record["lines"],
            Holdout(validation, reserve, arrays.pop("read"), **record["holdout"]),
            excerpt,
            arrays.pop("known"),
            NGramTable(arrays.pop("phrases"), record["phrases"]["slots"]),
            embedding_size=record["network"]["architecture"]["inputs"],
            ngram_source=record["phrases"]["counted"],
        )

    @staticmethod
    def compute_signature(document: PolicyDocument, run: RunPaths) -> str:
        return get_corpus_source(document, run).compute_signature()

    @classmethod
    def load_dataset(
        cls, document: PolicyDocument, run: RunPaths, cache_directory: Path, previous: PreviousData | None
    ) -> TextDataset:
        policy = get_text_policy(document)
        old_task = previous.task if previous else None
        assert old_task is None or isinstance(old_task, TextTask)
        is_growing = previous is not None and previous.is_growing
        extendable = previous.extendable if previous else None
        if isinstance(extendable, TextDataset) and (extended := extendable.extend(is_growing)):
            return extended

        holdout = old_task.holdout if old_task and old_task.lines == policy.data.lines else None
        reusable = previous.reusable.corpus if previous and isinstance(previous.reusable, TextDataset) else None
        old_setting = previous.policy.data.validation if previous and not previous.is_other_run else None
        other_mode_validation = old_task.validation if old_task and not holdout else ""
        corpus = load_corpus(
            document, run, cache_directory, holdout, old_setting, reusable, other_mode_validation, is_growing
        )
        old_vocabulary = old_task.vocabulary if old_task else END_OF_LINE
        vocabulary = extend_vocabulary(old_vocabulary, corpus.tokens.alphabet + corpus.validation)
        ngrams, ngram_source = _update_ngrams(policy, corpus, vocabulary, old_task)
        task = cls(
            vocabulary,
            corpus.lines,
            corpus.holdout,
            corpus.sample_excerpt(),
            corpus.item_hashes,
            ngrams,
            _choose_embedding_size(policy, len(vocabulary), len(ngrams), old_task),
            ngram_source,
        )
        return TextDataset(task, corpus)


TASK = TextTask


def _list_weight_groups(network: ModelState) -> list[dict[str, Tensor]]:
    return [tensors for group, tensors in network.tensor_groups.items() if group in WEIGHT_ROLES]


def _update_ngrams(
    policy: TextPolicy, corpus: Corpus, vocabulary: str, old_task: TextTask | None
) -> tuple[NGramTable, str | None]:
    """Return `TextTask.ngrams` and `TextTask.ngram_source`. Select again only if the corpus or the setting changed."""
    if policy.phrases is False:
        return NGramTable.create_empty(), ""
    ngrams, old_source = (old_task.ngrams, old_task.ngram_source) if old_task else (NGramTable.create_empty(), "")
    source = f"{corpus.checksum} {policy.phrases is True}"
    if source == old_source or (old_source is None and not policy.phrases):
        return ngrams, old_source
    return select_ngrams(policy, corpus, vocabulary, ngrams), source


def _choose_embedding_size(
    policy: TextPolicy, vocabulary_size: int, ngram_count: int, old_task: TextTask | None
) -> int:
    size = old_task.embedding_size if old_task else 128 if vocabulary_size > LARGE_VOCABULARY_SIZE else 32
    adds_large_table = ngram_count > LARGE_NGRAM_COUNT and not (old_task and old_task.ngrams)
    is_affordable = 4 * 64 * vocabulary_size < policy.autopilot.max_parameters
    return max(size, 64) if adds_large_table and is_affordable else size


class TextDataset:
    def __init__(self, task: TextTask, corpus: Corpus) -> None:
        self.task = task
        self.corpus = corpus
        self.size = len(corpus.tokens)
        self.checksum = corpus.checksum
        self.signature = corpus.signature
        self.cursors = corpus.cursors
        self.novelty = corpus.novelty
        self.warnings = corpus.warnings
        self.item_length = len(task.excerpt) / task.excerpt.count(END_OF_LINE) if corpus.lines else 0.0
        self._sampler: tuple[int, BatchSampler] | None = None  # with its seed
        self._baselines: dict[str, float] | None = None

    def extend(self, is_growing: bool) -> TextDataset | None:
        """Return this dataset with the appended text, or None if the files need a full read."""
        if (corpus := appending.extend_corpus(self.corpus, is_growing)) is None:
            return None
        vocabulary = extend_vocabulary(self.task.vocabulary, corpus.tokens.alphabet)
        task = replace(self.task, vocabulary=vocabulary, holdout=corpus.holdout, item_hashes=corpus.item_hashes)
        dataset = TextDataset(task, corpus)
        dataset._baselines = self._baselines  # the validation text is the same
        return dataset

    def compute_baselines(self) -> dict[str, float]:
        self._baselines = self._baselines or dict(zip(SPEC.baselines, self.corpus.compute_baselines()))
        return dict(self._baselines)

    def next_batch(self, cursor: DataCursor, batch_size: int, window: int, seed: int) -> tuple[Batch, DataCursor]:
        if self._sampler is None or self._sampler[0] != seed:
            self._sampler = seed, create_sampler(self.corpus, self.task, seed)
        return self._sampler[1].next_batch(cursor, batch_size, window)


def get_character_model(state: TrainingState) -> TextModel:
    if not isinstance(state.task, TextTask):
        raise Refused("This run is trained on a table, so it cannot generate or score text. Use `growable forecast`.")
    return TextModel(state.task, state.network, state.precision)
