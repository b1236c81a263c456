"""Commands that use a trained network."""

import secrets
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from growable import limits
from growable.cli.common import open_for_inference
from growable.cli.options import NameArgument, SnapshotOption, declare_arguments, declare_number_option, split_run_name
from growable.cli.output import CommandOutput, print_output, print_warning
from growable.data.files import find_files
from growable.errors import Refused
from growable.formatting import format_loss
from growable.paths import Home
from growable.serialization import write_atomically
from growable.tasks import parse_policy
lazy from growable.policy.schema import is_encoding
lazy from growable.tasks.output_guard import check_output_path
lazy from growable.tasks.series.display import format_delimited, format_forecast, format_scores
lazy from growable.tasks.series.export import export_forecaster
lazy from growable.tasks.series.inference import forecast_table, get_default_source, read_table, score_table
lazy from growable.tasks.series.task import get_series_task
lazy from growable.tasks.text.evaluation import score_lines, score_text
lazy from growable.tasks.text.export import export_text_model
lazy from growable.tasks.text.generation import (
    Sample,
    TokenSampler,
    encode_prompt,
    generate_samples,
    stream_sample,
    stream_until_stop,
    truncate_sample,
)
lazy from growable.tasks.text.reader import restore_line_breaks
lazy from growable.tasks.text.search import SearchOptions, find_likeliest_texts
lazy from growable.tasks.text.task import get_character_model
lazy from growable.training.state import TrainingState

DELIMITERS = {".csv": ",", ".tsv": "\t"}
SAMPLE_SEPARATOR = "\n\n" + "-" * 40 + "\n"


def sample_text(
    name: NameArgument = None,
    prime: Annotated[str, typer.Option(metavar="TEXT", description="The prompt to continue.")] = "",
    length: Annotated[
        int, declare_number_option("--length", "Characters to generate.", 0, limits.MAX_SAMPLE_CHARS)
    ] = 500,
    stop: Annotated[
        str | None, typer.Option(metavar="TEXT", description="Stop before this string; \\n is a line break.")
    ] = None,
    count: Annotated[
        int | None,
        declare_number_option(
            "--count", "Number of samples. Default: 1, or 10 for a list.", 1, limits.MAX_SAMPLE_COUNT
        ),
    ] = None,
    temperature: Annotated[
        float,
        declare_number_option("--temperature", "Sampling temperature; 0 is greedy decoding.", 0, number_type=float),
    ] = 0.8,
    top_k: Annotated[int | None, declare_number_option("--top-k", "Sample from the N likeliest characters.", 1)] = None,
    top_p: Annotated[
        float | None,
        declare_number_option("--top-p", "Nucleus sampling with cumulative probability X.", 1e-9, 1, float),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", description="Random seed, for reproducible samples.")] = None,
    search: Annotated[
        Literal["beam", "astar"] | None, typer.Option(description="Search for the likeliest text instead of sampling.")
    ] = None,
    width: Annotated[
        int | None, declare_number_option("--width", "Beam width of a search.", 1, limits.MAX_BEAM_WIDTH)
    ] = None,
    lookahead: Annotated[
        int | None,
        declare_number_option("--lookahead", "Characters that a search looks ahead before it commits to one.", 1, 2000),
    ] = None,
    allow_loops: Annotated[bool, typer.Option("--allow-loops", description="Let a search repeat itself.")] = False,
    new: Annotated[
        bool | None,
        typer.Option(description="Omit items that are in the training list. Default: on, except in a search."),
    ] = None,
    snapshot: SnapshotOption = "latest",
    home: str | None = None,
    as_json: bool = False,
) -> CommandOutput:
    """Generate text."""
    state = open_for_inference(Home.from_path(home).find_run(name), snapshot).state
    model = get_character_model(state)
    is_list = model.context.lines
    count = count or (10 if is_list else 1)
    if not is_list and count * length > limits.MAX_SAMPLE_CHARS:
        raise Refused(f"--count times --length is more than {limits.MAX_SAMPLE_CHARS:,} characters, the limit.")
    encode_prompt(model.context, prime)  # refuses unknown characters before anything is printed
    seed = secrets.randbits(62) if seed is None else seed
    sampler = TokenSampler(temperature, top_k, top_p)
    stop = stop and stop.replace("\\n", "\n")
    is_streaming = count == 1 and not is_list and not as_json and not (search and stop)
    printed_chunks: list[str] = []
    notes: list[str] = []

    def print_chunk(text: str) -> None:
        if is_streaming:
            printed_chunks.append(text)
            print_output(text, end="", verbatim=True)

    print_chunk(prime)
    if search:
        options = SearchOptions(
            search == "astar",
            width or SearchOptions.width,
            lookahead or SearchOptions.lookahead,
            allow_loops,
            bool(new),
        )
        samples = find_likeliest_texts(model, prime, length, count, options, print_chunk)
    elif is_streaming:
        for text in stream_until_stop(stream_sample(model, prime, length, sampler, seed), stop):
            print_output(text, end="", verbatim=True)
        samples = [Sample("", 0)]
    else:
        samples, discarded_count = generate_samples(model, prime, length, count, sampler, seed, new is not False)
        if is_list:
            notes.append(f"Discarded {discarded_count} that were repeated, unfinished or already in the list.")
    if is_streaming:
        print_output((prime + samples[0].text)[len("".join(printed_chunks)) :], verbatim=True)
        return CommandOutput()
    if len(samples) < count:
        notes.append(f"Found only {len(samples)} of {count}.")
        if not search:
            notes.append("A higher --temperature finds more.")
    samples = [truncate_sample(model, prime, sample, stop) for sample in samples]
    is_one_per_line = is_list and not any("\n" in sample.text for sample in samples)
    text = ("\n" if is_one_per_line else SAMPLE_SEPARATOR).join(prime + sample.text for sample in samples)
    return CommandOutput([asdict(sample) for sample in samples], text, " ".join(notes), is_verbatim=True)


def write_forecast(
    arguments: Annotated[list[str] | None, declare_arguments("[TABLE]", "Default: all the run's data.")] = None,
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="FILE", description="A .csv or .tsv file.")
    ] = None,
    snapshot: SnapshotOption = "latest",
    home: str | None = None,
    as_json: bool = False,
) -> CommandOutput:
    """Forecast the steps after a table's end."""
    run_home = Home.from_path(home)
    name, tables = _split_forecast_arguments(run_home, arguments or [])
    run = run_home.find_run(name)
    output_path = check_output_path(output, run_home.path, tables) if output else None
    if output_path and output_path.suffix.lower() not in DELIMITERS:
        raise Refused(f"{output_path}: the name should end with .csv or .tsv.")
    paths = find_files(tables, Path.cwd(), run.reserved_directories)
    _, state, policy = open_for_inference(run, snapshot)
    model = get_series_task(state)
    list_data_files, encoding = get_default_source(run, policy)
    paths = paths or list_data_files()
    table, warnings = read_table(model, paths, encoding)
    forecast = forecast_table(model, state.network.to_functional_model(), table, str(paths[-1]))
    for warning in (*warnings, *forecast.warnings):
        print_warning(warning)
    columns = forecast.to_columns(as_text=True) if as_json or output_path else {}
    value = [dict(zip(columns, row)) for row in zip(*columns.values())] if as_json else None
    if output_path is None:
        return CommandOutput(value, "" if as_json else format_forecast(forecast))
    write_atomically(output_path, format_delimited(columns, DELIMITERS[output_path.suffix.lower()]))
    return CommandOutput(value, f"Wrote {len(columns['time']):,} rows to {output_path}, up to {columns['time'][-1]}.")


def _split_forecast_arguments(home: Home, arguments: list[str]) -> tuple[str | None, list[str]]:
    """Return NAME and [TABLE], both optional. A lone argument is NAME if it is a started run or cannot be a file."""
    if not arguments:
        return None, []
    if len(arguments) == 1 and "/" not in arguments[0]:
        path = Path(arguments[0])
        if home.get_run(arguments[0]).checkpoint_directory.exists() or not (path.suffix or path.exists()):
            return arguments[0], []
    return split_run_name(arguments, 1)


def score_file(
    arguments: Annotated[list[str], declare_arguments("FILE", "The text or table to score.")],
    window: Annotated[
        int | None, declare_number_option("--window", "Reset the recurrent state every N characters.", 1)
    ] = None,
    per_line: Annotated[
        bool, typer.Option("--each", description="Rank the lines from lowest to highest loss.")
    ] = False,
    last: Annotated[
        int | None, declare_number_option("--last", "Score only the forecasts of a table's last N rows.", 1)
    ] = None,
    encoding: Annotated[str | None, typer.Option(description="The file's encoding. Default: the policy's.")] = None,
    snapshot: SnapshotOption = "latest",
    home: str | None = None,
) -> CommandOutput:
    """Show how well the network predicts a text or a table."""
    name, [file] = split_run_name(arguments, 1)
    if not (path := Path(file)).exists():
        raise Refused(f"{path}: no such file.")
    run = Home.from_path(home).find_run(name)
    if encoding and not is_encoding(encoding):
        raise Refused(f"--encoding {encoding} is not a text encoding that Python knows.")
    _, state, policy = open_for_inference(run, snapshot)
    data_settings = parse_policy(policy, run.policy_path, state.task.name).policy.data
    data_settings = data_settings.model_copy(update={"encoding": encoding or data_settings.encoding})
    is_series = state.task.name == "series"
    if (is_series and (window or per_line)) or (not is_series and last):
        raise Refused("--window and --each are for text, and --last is for a table.")
    if is_series:
        return _score_table_file(
            state, find_files([file], Path.cwd(), run.reserved_directories), data_settings.encoding, last
        )
    return _score_text_file(state, path, data_settings, window, per_line)


def _score_table_file(state: TrainingState, paths: list[Path], encoding: str, last: int | None) -> CommandOutput:
    model = get_series_task(state)
    table, warnings = read_table(model, paths, encoding)
    scores = score_table(model, state.network.to_functional_model(), table, last, str(paths[-1]))
    warning_text = "\n".join(filter(None, [*warnings, model.get_leakage_warning(table, last)]))
    return CommandOutput(scores, format_scores(scores), warning_text)


def _score_text_file(
    state: TrainingState, path: Path, data_settings: Any, window: int | None, per_line: bool
) -> CommandOutput:
    model = get_character_model(state)
    if window and (per_line or model.context.lines):
        raise Refused("--window is for running text. Each item is already scored from the initial state.")
    text = replace(data_settings.reader, lines=model.context.lines or per_line).adapt_to_file(path).read_text(path)
    if per_line:
        ranked = sorted(
            zip(map(restore_line_breaks, text.split("\n")), score_lines(model, text)),
            key=lambda pair: pair[1].nats_per_char,
        )
        table = "\n".join(f"{result.nats_per_char:7.4f}  {line}" for line, result in ranked)
        return CommandOutput([{"text": line, **result.to_json()} for line, result in ranked], table)
    result = score_text(model, text, window).to_json()
    summary = "{nats_per_char:.4f} nats ({bits_per_char:.4f} bits) a character, over {chars:,}.".format_map(result)
    if result["unseen_chars"]:
        summary += (
            f"\nOf those, {result['unseen_chars']:,} were never seen in training and cost 40 bits each. "
            f"The others cost {format_loss(result['nats_per_known_char'])} nats."
        )
    return CommandOutput(result, summary)


def export_model(
    arguments: Annotated[list[str], declare_arguments("FILE", "Ends with .safetensors or .onnx.")],
    snapshot: SnapshotOption = "latest",
    home: str | None = None,
) -> CommandOutput:
    """Write weights for use without growable."""
    name, [file] = split_run_name(arguments, 1)
    run = Home.from_path(home).find_run(name)
    path = check_output_path(file, run.home)
    if path.suffix not in (".safetensors", ".onnx"):
        raise Refused(f"{path}: the name should end with .safetensors or .onnx, which chooses the format.")
    entry, state, _ = open_for_inference(run, snapshot)
    if state.task.name == "text":
        export_text_model(get_character_model(state), path)
    else:
        export_forecaster(get_series_task(state), state.network, path)
    return CommandOutput({"file": str(path), "snapshot": entry.id}, f"Wrote {path} from snapshot {entry.id}.")
