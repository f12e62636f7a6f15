"""SQL that Sling runs in a PostgreSQL target, around its own last step."""

import dataclasses
import re
import string
from collections.abc import Iterable

from rivers_sling.definition.tables import Table, resolve_object, table_of
from rivers_sling.plan import sql, ties
from rivers_sling.plan.loads import HOW_TO_REFRESH, Load, Route
from rivers_sling.plan.stand_ins import STAND_INS

_COLUMNS = """
select attname as name, atttypid::regtype as base, format_type(atttypid, atttypmod) as type, attnum
from pg_attribute where attrelid = {} and attnum > 0 and not attisdropped"""

# The same for a name before and after Sling's `column_casing`.
_KEY = "coalesce(nullif(regexp_replace(lower({0}), '[^a-z0-9]', '', 'g'), ''), lower({0}))"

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

# PostgreSQL rounds a value to the type of its column, and drops a leading zero or a time zone, with no error.
_CHECK = f"""
for c in select s.name, s.type as new, t.type as old,
    s.base::text in ('text', 'character varying') and t.base::text in ('numeric', 'real', 'double precision') as parses
    from ({_COLUMNS.format("staged")}) s
    join ({_COLUMNS.format("target")}) t on lower(t.name) = lower(s.name) and t.type <> s.type
        and strpos(lower(s.name), '{ties.SLINGS_PREFIX}') <> 1
    where t.base::text in ('smallint', 'integer', 'bigint', 'numeric', 'date')
            and s.base::text in ('numeric', 'double precision', 'timestamp without time zone')
        or t.base::text in ('smallint', 'integer', 'bigint', 'numeric', 'real', 'double precision')
            and s.base::text in ('text', 'character varying')
        or t.base::text in ('text', 'character varying') and s.base::text = 'bytea'
        or t.base::text = 'timestamp without time zone' and s.base::text = 'timestamp with time zone'
        or t.base = s.base and t.type ~ '^timestamp[(][0-5]'
loop
    execute format('select exists (select from %s where %s)', staged, case
        when c.parses then format('%I ~ %L', c.name, '^ *([+]|-?0[0-9])')
        when c.new = 'bytea' then 'true'
        when c.new like '%with time zone' and c.old not like '%with time zone' then format('%I is not null', c.name)
        else format('%I::%s::%s <> %1$I', c.name, c.old, c.new) end) into hit;
    if hit then
        raise 'The column % of % is %, which would change values that are now %. %', c.name, target, c.old, c.new,
            'Alter the column, or load the table once with {HOW_TO_REFRESH}.';
    end if;
end loop;"""

_REPLACE = f"""
for c in select name from ({_COLUMNS.format("staged")}) s where {_KEY.format("name")} in ($columns) loop
    execute format($update, staged, c.name);
end loop;"""

# Both sides are compared as text, since some types have no equality. 1.5 and 1.50 are one number.
_PAIRS = f"""
select row_number() over () as place, {_KEY.format("t.name")} as word, lower(t.name) = lower($key) as is_named,
    format('%I%s::%s', s.name, case when s.type = 'boolean' and t.type ~ 'int' then '::int' end, t.type) as new,
    quote_ident(t.name) as old, case when t.base::text = 'numeric' then '' else '::text' end as shown
from ({_COLUMNS.format("staged")}) s join ({_COLUMNS.format("target")}) t on lower(t.name) = lower(s.name)"""

_PLACE = "tableoid::text || ctid::text"  # of a row, also in a table with partitions

_DROP_REPEATS = f"""
execute format('drop table if exists %s', $tally);
execute format('select count(*) from %s', staged) into total;
if total = 0 then return; end if;
select * into c from ({_PAIRS}) p where word = {_KEY.format("$key")} order by is_named desc limit 1;
if found then
    if $drops_older then
        execute format('delete from %s where %s < (select max(%s) from %s)', staged, c.new, c.old, target);
    end if;
    select array[staged::text, target::text, c.new, c.old, $lists] into tests from ({_PAIRS}) p
        where p.old = c.old or p.word not in ($ignored) and strpos(lower(p.old), '{ties.SLINGS_PREFIX}') <> 1;
    if $has_null_keys then
        execute format('select array_agg(id) from (%s) as found', format($settled, variadic tests)) into fixes;
        if fixes is not null then
            execute format('delete from %s where %s is null and {_PLACE} = any($1)', target, c.old) using fixes;
        end if;
    end if;
    execute format('select array_agg(id) filter (where is_repeat), bool_or(is_unclear) from (%s) as judged',
        format($pairing, variadic tests)) into repeats, hit;
    if hit then raise {sql.text(ties.UNCLEAR)}; end if;
    if fixes is not null then $check end if;
    execute format('delete from %s where ctid in (select unnest($1))', staged) using repeats;
elsif target is not null and not $merges then
    execute format('select exists (select from %s)', target) into hit;
    if hit then raise {sql.text(ties.NO_KEY)}; end if;
end if;
execute format('create table %s as select %s - count(*) as repeats from %s', $tally, total, staged);"""

_SAME_COLUMNS = f"""
for c in select name, s.type as new from ({_COLUMNS.format("staged")}) s
    right join ({_COLUMNS.format("target")}) t using (name) where s.type is distinct from t.type
loop
    raise 'The column % of % % in the source, but a view depends on the table. %', c.name, target,
        coalesce('is now ' || c.new, 'is gone'), 'Drop that view, load again, and then rebuild it.';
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
    for pairs in dict.fromkeys(load.replacements.values()):
        names, value = [name for name, own in load.replacements.items() if own == pairs], sql.replacing("%2$I", pairs)
        update = sql.text(f"update %1$s set %2$I = {value} where %2$I <> {value}")
        steps.append(string.Template(_REPLACE).safe_substitute(columns=_keys(names), update=update))
    if load.mode != "full-refresh" and checks_types(load):
        steps.append(_CHECK)
    if not steps:
        return load
    return load.with_target_options(pre_sql=_joined(_on_staged(load, route, "".join(steps)), _own(load, "pre_sql")))


def checks_types(load: Load) -> bool:
    """With these options, the staged rows or the table do not have the types that they will have in the end."""
    return not any(map(load.target_options.get, ("adjust_column_type", "table_ddl")))


def dropping_repeats(load: Load, route: Route) -> Load:
    """Take the rows that the table has already out of the staged ones, and leave their number in `tally`.

    It comes after the user's `pre_sql`, which may delete rows of the table in order to replace them.
    """
    assert load.comparison
    key, ignored, drops_older, has_null_keys = load.comparison
    parts = ties.column_parts("%1$s", "%2$s%4$s", "%3$s%4$s", "%5$s", "%6$s", merges=load.merges)
    places = {name: f"%{n}$s" for n, name in enumerate(("staged", "target", "new_key", "old_key", *parts), 1)}
    arguments = f"place, new, old, shown, (word in ({_keys(load.primary_key)}))::text, (old = c.old)::text"
    lists = (f"string_agg(format({sql.text(one)}, {arguments}), ', ' order by place)" for one in parts.values())
    values = {
        "key": sql.text(key),
        "tally": sql.text(tally(load, route)),
        "ignored": _keys(ignored),
        "drops_older": str(drops_older),
        "merges": str(load.merges),
        "has_null_keys": str(has_null_keys),
        # Sling goes on with `pre_sql` after a statement has failed, and a load that fails must delete no row.
        "check": _CHECK if checks_types(load) else "",
        "settled": sql.text(ties.settled(old_id=_PLACE, **places)),
        "pairing": sql.text(ties.pairing(row_id="ctid", **places)),
        "lists": ", ".join(lists),
    }
    body = string.Template(_DROP_REPEATS).safe_substitute(values)
    return load.with_target_options(pre_sql=_joined(_own(load, "pre_sql"), _on_staged(load, route, body)))


def tally(load: Load, route: Route) -> str:
    """A table for one number, since Sling shows nothing that its `pre_sql` finds."""
    table = load.table(route)
    schema = table and table.schema
    return ".".join(sql.name(part) for part in (schema, load.beside("tally", route)[0]) if part and "{" not in part)


def under_view(load: Load, route: Route) -> Load:
    """A full refresh that keeps its table, since Sling's `drop table` would fail."""
    options = load.target_options
    if load.mode != "full-refresh" or options.get("ignore_existing"):
        return load
    names_its_table = re.search(r"\{(object|target)[_.]", _own(load, "post_sql"))
    if not (load.settings.get("hooks") or options.get("pre_sql") or options.get("table_ddl") or names_its_table):
        return _refilling(load, route)
    # The user's own code counts on the real table. With the same columns, emptying it is as good as dropping it.
    guard = _joined(_own(load, "pre_sql"), _on_staged(load, route, _SAME_COLUMNS))
    return load.having(mode="truncate").with_target_options(pre_sql=guard)


def _refilling(load: Load, route: Route) -> Load:
    """Sling loads another table. One statement in its `post_sql` then moves rows and columns over, all or none."""
    table = load.table(route)
    assert table
    name, beside = load.beside("new", route)
    block = _block(_relation(table.schema, sql.text(name)), _relation(table.schema, sql.text(table.name)), _REFILL)
    load = load.with_target_options(post_sql=_joined(block, _own(load, "post_sql")))
    return dataclasses.replace(load.having(object=beside), real_object=str(table))


def _on_staged(load: Load, route: Route, body: str) -> str:
    """A statement that knows the load's table as `target`, and Sling's staging table as `staged`."""
    table = load.table(route)
    assert table
    if "{" in str(table):  # only Sling can fill it in, and does so in `pre_sql` too
        table = Table(None, table.schema and "{object_schema}", "{object_table}")
    own = table_of(resolve_object(str(load.target_options.get("table_tmp") or ""), load.name, route.variables))
    name = sql.text(own.name) if own else f"lower({sql.text(table.name)}) || '_tmp'"
    staged = _relation((own and own.schema) or table.schema, name)
    return _block(staged, _relation(table.schema, sql.text(table.name)), body)


def _keys(columns: Iterable[str]) -> str:
    return ", ".join(_KEY.format(sql.text(name)) for name in sorted(columns) or [""])


def _relation(schema: str | None, name: str) -> str:
    return f"to_regclass(concat_ws('.', quote_ident({sql.text(schema) if schema else 'null'}), quote_ident({name})))"


def _block(staged: str, target: str, body: str) -> str:
    # In single quotes, since Sling splits SQL at every other semicolon.
    return "do " + sql.text(
        f"declare staged regclass := {staged}; target regclass := {target};\n"
        "c record; hit boolean; detail text; tests text[]; fixes text[]; total bigint; repeats tid[];\n"
        "begin if staged is null then raise 'This version of Sling has put its rows in an unknown table.'; end if;"
        f"{body}\nend"
    )


def _own(load: Load, key: str) -> str:
    return str(load.target_options.get(key) or "")


def _joined(first: str, second: str) -> str:
    return "\n;\n".join(filter(None, (first, second)))
