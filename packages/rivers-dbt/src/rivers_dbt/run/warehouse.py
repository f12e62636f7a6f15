"""Asks the warehouse through another dbt program, which cannot be asked anything while it builds.

The questions run in a project of their own with the same profile. It parses at once, and has no hooks.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import ReportOptions
from rivers_dbt.definition.project_files import read_yaml
from rivers_dbt.plan.args import Args
from rivers_dbt.results.events import Log
from rivers_dbt.results.explanations import without_paths_in
from rivers_dbt.run.destination import profiles_file, with_dotenv
from rivers_dbt.run.launch import Request, decoder_for, launch, start_early
from rivers_dbt.run.standby import Standby

_MARK = "rivers-answer "
_MACRO = """
{%% macro rivers_ask(questions=none) %%}
  {%% for question in %s %%}
    {%% set rows = [] %%}
    {%% if question is string %%}
      {%% set table = run_query(question) %%}
      {%% do rows.append(table.column_names | list) %%}
      {%% for row in table.rows %%}
        {%% set cells = [] %%}
        {%% for cell in row %%}{%% do cells.append(none if cell is none else cell | string) %%}{%% endfor %%}
        {%% do rows.append(cells) %%}
      {%% endfor %%}
    {%% elif question[2] is not string %%}
      {%% do rows.append(["name", "type"]) %%}
      {%% for name in question[2] %%}
        {%% set relation = adapter.get_relation(database=question[0] or none, schema=question[1], identifier=name) %%}
        {%% if relation %%}{%% do rows.append([name, relation.type | string]) %%}{%% endif %%}
      {%% endfor %%}
    {%% else %%}
      {%% do rows.append(["name", "type"]) %%}
      {%% set database = question[0] or none %%}
      {%% set relation = api.Relation.create(database=database, schema=question[1], identifier=question[2]) %%}
      {%% for column in adapter.get_columns_in_relation(relation) %%}
        {%% do rows.append([column.name, column.data_type]) %%}
      {%% endfor %%}
    {%% endif %%}
    {%% do log("%s" ~ tojson(rows), info=true) %%}
  {%% endfor %%}
{%% endmacro %%}
"""
_KEPT_SETTINGS = ("profile", "quoting", "flags")
_KEPT_OPTIONS = (("--profile",), ("--target", "-t"), ("--vars",))
_OF_OTHER_PROJECT = ("DEFER", "DEFER_STATE", "STATE", "PACKAGES_INSTALL_PATH", "WRITE_CATALOG", "WARN_ERROR")


class ColumnsOf(NamedTuple):
    """A question for the adapter, which is exact and free on every warehouse. Its rows are a name and a type."""

    database: str | None
    schema: str | None
    identifier: str


class KindOf(NamedTuple):
    """A question for the adapter, about several relations of one schema. Each that exists has a row: name and type."""

    database: str | None
    schema: str | None
    identifiers: Sequence[str]


Question = str | ColumnsOf | KindOf  # text is SQL


class Answer(NamedTuple):
    """Each value is text, or None."""

    names: Sequence[str] = ()
    rows: Sequence[Sequence[Any]] = ()
    error: str = ""


class Ahead(NamedTuple):
    """A v2 that has these questions, and waits to connect."""

    questions: Sequence[Question]
    asking: Request
    folder: Path


@contextlib.contextmanager
def ahead(request: Request, questions: Sequence[Question]) -> Iterator[Ahead]:
    """Most of the time that v2 takes to answer is its start, and that can pass while another command builds."""
    with kit.private_dir() as folder, contextlib.closing(Standby()) as standby:
        asking = _project(request, folder, questions).on(standby)
        start_early(asking)
        yield Ahead(questions, asking, folder)


def ask(
    request: Request, masker: kit.Masker, questions: Sequence[Question], early: Ahead | None = None
) -> list[Answer]:
    """An answer for each question, on the target of this request. It does not raise.

    dbt ends at the first error, and is started again for the rest. An error that repeats is the connection's.
    """
    answers: list[Answer] = []
    while rest := questions[len(answers) :]:
        if early and early.questions == rest:
            answered, error = _ask(early.asking, early.folder, masker)
        else:
            with kit.private_dir() as folder:
                answered, error = _ask(_project(request, folder, rest), folder, masker)
        is_hopeless = not answered and bool(answers) and answers[-1].error == error
        answers += answered
        if len(answered) < len(rest):
            answers += [Answer(error=error)] * (len(rest) if is_hopeless else 1)
    return answers


def _ask(asking: Request, folder: Path, masker: kit.Masker) -> tuple[list[Answer], str]:
    logs: list[Log] = []
    decode = decoder_for(asking)
    try:
        with launch(asking, masker) as process:
            logs.extend(event for line in process for event in decode(line.raw) if isinstance(event, Log))
    except (kit.ToolError, kit.ToolTimeout) as error:
        logs.append(Log("error", str(error).partition(" Its last lines")[0]))
    answers = []
    for log in logs:
        if log.level == "info" and log.message.startswith(_MARK):
            with contextlib.suppress(ValueError):  # dbt is killed in the middle of it
                names, *rows = json.loads(log.message.removeprefix(_MARK))
                answers.append(Answer(names, rows))
    errors = [log.message for log in logs if log.level == "error"]
    return answers, masker.mask(without_paths_in(folder.name, errors[-1]) if errors else "dbt gave no answer")


def _project(request: Request, folder: Path, questions: Sequence[Question]) -> Request:
    """dbt still runs in the user's project directory, where the profile's relative paths start."""
    args = next(with_dotenv(request.args, request.project_dir), request.args)
    settings = read_yaml(request.project_dir / "dbt_project.yml")
    kept = {name: settings[name] for name in _KEPT_SETTINGS if name in settings}
    (folder / "dbt_project.yml").write_text(yaml.safe_dump({"name": "rivers_questions", **kept}), "utf-8")
    (folder / "macros").mkdir()
    literal = json.dumps(
        [[part or "" for part in q] if isinstance(q, tuple) else q for q in questions], ensure_ascii=False
    )
    words, parses = ["run-operation", "rivers_ask", "--project-dir", str(folder)], folder
    if not request.executable:  # no one sees a worker's arguments, and so its parse holds no question and can be kept
        words, literal = [*words, "--args", f'{{"questions": {literal}}}'], "questions"
        parses = request.saved_parse.with_name("rivers-questions")
        with contextlib.suppress(OSError):  # the parse is then kept for this process only
            parses.mkdir(exist_ok=True)
    (folder / "macros" / "rivers_ask.sql").write_text(_MACRO % (literal, _MARK), "utf-8")
    words += ["--profiles-dir", str(profiles_file(args, request.project_dir).parent)]
    words += [word for names in _KEPT_OPTIONS if args.has(*names) for word in (names[0], args.value(*names) or "")]
    dropped = {f"{prefix}{name}" for prefix in ("DBT_", "DBT_ENGINE_") for name in (*_OF_OTHER_PROJECT, "LOG_PATH")}
    return dataclasses.replace(
        request,
        args=Args(tuple(words), {name: value for name, value in args.env.items() if name not in dropped}),
        target_path=folder,
        keep_artifacts=False,
        saved_parse=parses / request.saved_parse.name,
        report=ReportOptions(),
        manifest=None,
        parse_key=None,
        standby=None,
    )
