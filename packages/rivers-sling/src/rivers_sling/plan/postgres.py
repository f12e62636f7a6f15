"""SQL that Sling runs in a PostgreSQL target, around its own last step."""

import dataclasses
import re

from rivers_sling.definition.tables import Table, resolve_object, table_of
from rivers_sling.plan import sql
from rivers_sling.plan.loads import HOW_TO_REFRESH, Load, Route
from rivers_sling.plan.stand_ins import STAND_INS

_COLUMNS = """
select attname as name, atttypid::regtype as base, format_type(atttypid, atttypmod) as type, attnum
from pg_attribute where attrelid = {} and attnum > 0 and not attisdropped"""

_RESTORE = f"""
for c in select name, base, real, stand_in from ({_COLUMNS.format("staged")}) s
    join (values $stand_ins) v(kind, real, stand_in) on kind::regtype = base
loop
    tests := tests || format('%I = %L', c.name, c.stand_in);
    fixes := fixes || format('update %s set %I = %L where %2$I = %4$L', staged, c.name, c.real, c.stand_in);
end loop;
if tests is not null then
    execute format('select exists (select from %s where %s)', staged, array_to_string(tests, ' or ')) into hit;
    if hit then execute array_to_string(fixes, '; '); end if;
end if;"""

# PostgreSQL rounds a value to the type of its column, and drops a leading zero, with no error.
_CHECK = f"""
for c in select s.name, s.type as new, t.type as old,
    s.base::text in ('text', 'character varying') and t.base::text in ('numeric', 'real', 'double precision') as parses
    from ({_COLUMNS.format("staged")}) s
    join ({_COLUMNS.format("target")}) t on lower(t.name) = lower(s.name) and t.type <> s.type
    where t.base::text in ('smallint', 'integer', 'bigint', 'numeric', 'date')
            and s.base::text in ('numeric', 'double precision', 'timestamp without time zone')
        or t.base::text in ('smallint', 'integer', 'bigint', 'numeric', 'real', 'double precision')
            and s.base::text in ('text', 'character varying')
        or t.base::text in ('text', 'character varying') and s.base::text = 'bytea'
loop
    execute format('select exists (select from %s where %s)', staged, case
        when c.parses then format('%I ~ %L', c.name, '^ *-?0[0-9]')
        when c.new = 'bytea' then 'true'
        else format('%I::%s::%s <> %1$I', c.name, c.old, c.new) end) into hit;
    if hit then
        raise 'The column % of % is %, which would change values that are now %. %', c.name, target, c.old, c.new,
            'Alter the column, or load the table once with {HOW_TO_REFRESH}.';
    end if;
end loop;"""

_REFILL = f"""
execute format('truncate %s', target);
for c in select name, s.type as new, t.type as old from ({_COLUMNS.format("staged")}) s
    full join ({_COLUMNS.format("target")}) t using (name) order by s.attnum
loop
    begin
        if c.old is null then
            execute format('alter table %s add column %I %s', target, c.name, c.new);
        elsif c.new is null then
            execute format('alter table %s drop column %I', target, c.name);
        elsif c.new <> c.old then
            execute format('alter table %s alter column %I type %s using null', target, c.name, c.new);
        end if;
    exception when feature_not_supported or dependent_objects_still_exist then
        get stacked diagnostics detail = pg_exception_detail;
        begin
            execute format('select exists (select from %s where %I::text::%s::text::%s::text <> %2$I::text)',
                staged, c.name, c.old, c.new) into hit;
        exception when others then hit := true;
        end;
        if hit then
            raise 'The column % of % % in the source, but a view needs it as it is (%). %', c.name, target,
                coalesce('is now ' || c.new, 'is gone'), detail, 'Drop that view, load again, and then rebuild it.';
        end if;
        fixes := fixes || format('%I::text::%s', c.name, c.old);
        tests := tests || quote_ident(c.name);
        continue;
    end;
    if c.new is not null then
        fixes := fixes || quote_ident(c.name);
        tests := tests || quote_ident(c.name);
    end if;
end loop;
execute format('insert into %s (%s) select %s from %s',
    target, array_to_string(tests, ', '), array_to_string(fixes, ', '), staged);
execute format('drop table %s', staged);"""


def checking_rows(load: Load, route: Route) -> Load:
    """Before the staged rows go into the table, put real values back, and fail if the table would round any."""
    steps = []
    if load.has_stand_ins:
        rows = [
            f"('{kind}', '{real}', '{stand_in}')"
            for kind, pairs in STAND_INS.items()
            for real, stand_in in pairs.items()
            if kind != "text"
        ]
        steps.append(_RESTORE.replace("$stand_ins", ", ".join(rows)))
    if load.mode != "full-refresh" and not any(map(load.target_options.get, ("adjust_column_type", "table_ddl"))):
        steps.append(_CHECK)
    table = load.table(route)
    if not steps or not table:
        return load
    if "{" in str(table):  # only Sling can fill it in, and does so in `pre_sql` too
        table = Table(None, table.schema and "{object_schema}", "{object_table}")
    own = table_of(resolve_object(str(load.target_options.get("table_tmp") or ""), load.name, route.variables))
    name = sql.text(own.name) if own else f"lower({sql.text(table.name)}) || '_tmp'"
    staged = _relation((own and own.schema) or table.schema, name)
    block = _block(staged, _relation(table.schema, sql.text(table.name)), "".join(steps))
    return load.with_target_options(pre_sql=_joined(block, load.target_options.get("pre_sql")))


def can_refill(load: Load) -> bool:
    """Whether `refilling` may stand in for this load. SQL of the user's own may count on Sling's way."""
    options = load.target_options
    return (
        load.mode == "full-refresh"
        and not load.settings.get("hooks")
        and not any(map(options.get, ("pre_sql", "table_ddl", "ignore_existing")))
        and not re.search(r"\{(object|target)[_.]", options.get("post_sql") or "")
    )


def refilling(load: Load, route: Route) -> Load:
    """Replace the rows and columns of a table that a view depends on, since Sling's `drop table` would fail.

    Sling loads another table. One statement in its `post_sql` then moves the rows over, all or none.
    """
    table = load.table(route)
    assert table
    name, beside = load.beside("new", route)
    block = _block(_relation(table.schema, sql.text(name)), _relation(table.schema, sql.text(table.name)), _REFILL)
    load = load.with_target_options(post_sql=_joined(block, load.target_options.get("post_sql")))
    return dataclasses.replace(load.having(object=beside), real_object=str(table))


def _relation(schema: str | None, name: str) -> str:
    return f"to_regclass(concat_ws('.', quote_ident({sql.text(schema) if schema else 'null'}), quote_ident({name})))"


def _block(staged: str, target: str, body: str) -> str:
    # In single quotes, since Sling splits SQL at every other semicolon.
    return "do " + sql.text(
        f"declare staged regclass := {staged}; target regclass := {target};\n"
        "c record; hit boolean; detail text; tests text[]; fixes text[];\n"
        "begin if staged is null then raise 'This version of Sling has put its rows in an unknown table.'; end if;"
        f"{body}\nend"
    )


def _joined(ours: str, own: str | None) -> str:
    return f"{ours};\n{own}" if own else ours
