"""`growable.load` and `growable.node_history`: a run's trained model as torch modules, and one node's history."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from growable.checkpoint.node_history import NodeHistory, read_node_history
from growable.checkpoint.store import CheckpointStore
from growable.migrations.pickles import rename_module_attributes
from growable.model.architecture import READOUT, get_bias_key, get_connection_key
from growable.model.forward import TensorDict
from growable.model.state import AVERAGE, WEIGHTS, ModelState
from growable.nn.hidden_state import RECENT_TOKEN_SLOT_COUNT, LSTMState, count_cell_state_rows, pack_into_rows
from growable.nn.lstm import LSTM
from growable.paths import Home
from growable.tasks.snapshots import open_snapshot
from growable.tasks.text.evaluation import score_text
from growable.tasks.text.generation import TokenSampler, encode_known_text, generate_samples
from growable.tasks.text.head import EMBEDDING_KEY
from growable.tasks.text.model import TextModel
from growable.tasks.text.ngrams import NGRAM_EMBEDDING_KEY, NGRAM_LOOKBACK, NGramTable
from growable.tasks.text.reader import join_items, restore_line_breaks
from growable.tasks.text.task import get_character_model
from growable.tasks.text.tokenizer import END_OF_LINE, UNKNOWN_ID, decode_ids
lazy from growable.nn.pretrained_forecaster import SeriesModel
lazy from growable.tasks.series.inference import get_default_source
lazy from growable.tasks.series.task import get_series_task


class PretrainedModel(nn.Module):
    """A run's recurrent layers and readout, with a snapshot's averaged weights.

    Attributes:
        lstm: The recurrent layers, as a `growable.LSTM`.
        readout: The `nn.Linear` that reads the output of `lstm`.
    """

    def __init__(self, model_state: ModelState) -> None:
        super().__init__()
        weights = model_state.tensor_groups[AVERAGE]
        readout = model_state.architecture.readout
        self._task_architecture = model_state.architecture
        self.lstm = LSTM.from_model_state(model_state)
        self.readout = nn.Linear(self.lstm.output_size, readout.width, device="meta")
        self.readout.weight = nn.Parameter(
            torch.cat([weights[get_connection_key(READOUT, producer)] for producer in readout.reads], 1)
        )
        self.readout.bias = nn.Parameter(weights[get_bias_key(READOUT)])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(rename_module_attributes(state))

    def _get_model_state(self, embeddings: TensorDict | None = None) -> ModelState:
        """Return the current weights, which the caller may have trained or edited, together with `embeddings`."""
        model_state = self.lstm.to_model_state([self.readout])
        architecture = model_state.architecture.replace_task_axes(self._task_architecture)
        weights = model_state.weights | (embeddings or {})
        return replace(model_state, architecture=architecture, tensor_groups={WEIGHTS: weights})


class NGramEmbedding(nn.Embedding):
    """Sums each character's embedding and those of the n-grams that end with it. Time is the first axis."""

    def __init__(self, weights: TensorDict, ngrams: NGramTable) -> None:
        super().__init__(len(weights[EMBEDDING_KEY]), weights[EMBEDDING_KEY].shape[1], _weight=weights[EMBEDDING_KEY])
        self._ngrams = ngrams
        self.phrases = nn.Parameter(weights[NGRAM_EMBEDDING_KEY]) if ngrams else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(rename_module_attributes(state))

    def forward(self, input: Tensor, before: Tensor | None = None) -> Tensor:
        """Embed the ids `input`. `before` holds the `NGRAM_LOOKBACK` ids that precede them."""
        if self.phrases is None:
            return super().forward(input)
        ngram_ids = self._ngrams.build_inputs(input, before)[..., 1:]
        return super().forward(input) + F.embedding(ngram_ids, self.phrases, padding_idx=0).sum(-2)


class CharacterModel(PretrainedModel):
    """A text run's character-level language model, as `growable.load` returns it.

    Attributes:
        embedding: The `nn.Embedding` of the character ids. It adds the run's n-gram embeddings, if there are any.
        lstm: The recurrent layers, as a `growable.LSTM`.
        readout: The `nn.Linear` that converts the output of `lstm` to logits.
        vocabulary: The characters that the model knows.
    """

    def __init__(self, model: TextModel) -> None:
        super().__init__(model.network)
        self._text_model = model
        self.vocabulary = model.context.vocabulary
        self.embedding = NGramEmbedding(model.network.tensor_groups[AVERAGE], model.context.ngrams)

    def forward(self, ids: Tensor, state: LSTMState | None = None) -> tuple[Tensor, LSTMState]:
        """Predict the character after each of `ids`.

        Args:
            ids: Character ids from `encode`, of shape (time, batch) or (time,).
            state: The state that the previous call returned, or None to start without context.

        Returns:
            The logits, with the shape of `ids` and a last axis for the vocabulary, and the new state.

        Raises:
            Refused: If `state` does not fit the model or the batch size.
        """
        previous_ids = ids.new_full((NGRAM_LOOKBACK, *ids.shape[1:]), UNKNOWN_ID)
        width = self.lstm.output_size
        # The n-gram context is stored in extra rows of c, one byte per value, which is exact in any precision.
        extra_rows = -(-RECENT_TOKEN_SLOT_COUNT // width) if self.embedding.phrases is not None else 0
        if extra_rows and state is not None:
            h, c = state
            if len(c) == count_cell_state_rows(self.lstm.architecture) + extra_rows:
                id_bytes = torch.cat(list(c[-extra_rows:]), -1)[..., : 2 * NGRAM_LOOKBACK].long()
                low_bytes, high_bytes = id_bytes.movedim(-1, 0).chunk(2)
                previous_ids = (low_bytes + 256 * high_bytes + UNKNOWN_ID).to(ids)
                state = h, c[:-extra_rows]
        outputs, (h, c) = self.lstm(self.embedding(ids, previous_ids), state)
        if extra_rows:
            recent_ids = torch.cat([previous_ids, ids])[-NGRAM_LOOKBACK:] - UNKNOWN_ID
            id_bytes = torch.cat([recent_ids % 256, recent_ids // 256]).movedim(0, -1)
            slots = F.pad(id_bytes, (0, RECENT_TOKEN_SLOT_COUNT - 2 * NGRAM_LOOKBACK))
            c = torch.cat([c, pack_into_rows(slots, width).to(c)])
        return self.readout(outputs), (h, c)

    def encode(self, text: str) -> Tensor:
        """Convert text to character ids.

        Args:
            text: The text to convert.

        Returns:
            The ids, as an int64 tensor of shape (time,).

        Raises:
            Refused: If `text` has a character that is not in `vocabulary`.
        """
        return torch.from_numpy(encode_known_text(self._text_model.context, text, "The text")).long()

    def decode(self, ids: Tensor) -> str:
        """Convert character ids to text.

        Args:
            ids: A tensor of shape (time,).

        Returns:
            The text.
        """
        return restore_line_breaks(decode_ids(self.vocabulary, ids.cpu().numpy()))

    def sample(self, prime: str = "", length: int = 500, temperature: float = 0.8, seed: int = 0) -> str:
        """Generate text with the current weights.

        Args:
            prime: The prompt to continue.
            length: The number of characters to generate. An item of a list may end earlier.
            temperature: The divisor of the logits. Lower values give more probable text.
            seed: The seed of the sampler.

        Returns:
            The text after `prime`; for a run that learned a list, the rest of one item.

        Raises:
            Refused: If `prime` has a character that is not in `vocabulary`.
        """
        samples, _ = generate_samples(
            self._get_current_model(), prime, length, 1, TokenSampler(temperature), seed, False
        )
        return samples[0].text if samples else ""

    def score(self, text: str) -> Mapping[str, float | None]:
        """Evaluate the current weights on a text.

        Args:
            text: The text to predict; for a run that learned a list, one item per line.

        Returns:
            The fields that `growable score --json` prints, such as `nats_per_char`.
        """
        model = self._get_current_model()
        text = join_items(filter(None, map(str.strip, text.split(END_OF_LINE)))) if model.context.lines else text
        return score_text(model, text).to_json()

    def _get_current_model(self) -> TextModel:
        embeddings = {EMBEDDING_KEY: self.embedding.weight.detach()}
        if self.embedding.phrases is not None:
            embeddings[NGRAM_EMBEDDING_KEY] = self.embedding.phrases.detach()
        return self._text_model._replace(network=self._get_model_state(embeddings))


def load(name: str | None = None, at: str = "latest", home: str | Path | None = None) -> Any:
    """Load a run's model from a snapshot, with its averaged weights.

    Args:
        name: The run's name. It may be omitted if `home` has only one run.
        at: The snapshot: an id, a tag, "latest" or "best".
        home: The directory that contains the runs. Defaults to the one that the commands use.

    Returns:
        A `CharacterModel` for a text run or a `SeriesModel` for a forecasting run, on the CPU and in evaluation mode.

    Raises:
        Refused: If the run or the snapshot does not exist, or the run belongs to a `Tracker`.
    """
    run = Home.from_path(home).find_run(name)
    _, state, policy = open_snapshot(CheckpointStore(run.checkpoint_directory), str(at), warnings.warn)
    if state.task.name == "text":
        return CharacterModel(get_character_model(state)).eval()
    return SeriesModel(get_series_task(state), state.network, *get_default_source(run, policy)).eval()


def node_history(name: str | None, node: int, home: str | Path | None = None) -> NodeHistory:
    """Read one node's weights and usefulness from every snapshot that contains it.

    Args:
        name: The run's name, or None if `home` has only one run.
        node: The node's id, as `growable nodes` or `LSTM.node_ids` gives it.
        home: The directory that contains the runs. Defaults to the one that the commands use.

    Returns:
        A `NodeHistory` of NumPy arrays with one row per snapshot. NaN marks a connection that did not exist.

    Raises:
        Refused: If the run does not exist, or no snapshot contains `node`.
    """
    return read_node_history(CheckpointStore(Home.from_path(home).find_run(name).checkpoint_directory), node)
