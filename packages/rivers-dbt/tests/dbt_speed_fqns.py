"""Compares the index of fqns with dbt's own search, on seeded random names. It patches dbt, so it is a program."""

import random
from types import SimpleNamespace

from rivers_dbt.compat import patches
from rivers_dbt.definition.selection import pattern

if __name__ == "__main__":
    from dbt.contracts.graph.manifest import Manifest
    from dbt.graph.selector_methods import QualifiedNameSelectorMethod as Method

    plain = Method.search
    patches.fqn_indexed()
    assert Method.search is not plain
    chance = random.Random(1)

    def word():
        return "".join(chance.choices("aab_. ?[]é", k=chance.randint(1, 3)))

    fqns = [[word() for _ in range(chance.randint(3, 4))] for _ in range(400)]
    nodes = {str(key): SimpleNamespace(fqn=fqn, is_versioned=chance.random() < 0.2) for key, fqn in enumerate(fqns)}
    method, included = Method(Manifest(nodes=nodes), None, []), set(chance.sample(sorted(nodes), 350))
    matches = 0
    for fqn in fqns:
        for selector in (pattern(fqn)[4:], pattern(fqn[1:])[4:], ".".join(fqn[-2:]), fqn[-1]):
            found = set(method.search(included, selector))
            assert found == set(plain(method, included, selector)), selector
            matches += len(found)
    print(matches)
