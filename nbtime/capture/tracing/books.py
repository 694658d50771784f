"""Further accounts for a model's outline, for calls whose times are to be weighted differently."""

import copy

from nbtime.capture.tracing.accounts import FIRST, LATER, OUTSIDE, Account, Node, Routes


def accounts_of(node: Node) -> tuple[Account, ...]:
    return *node.accounts, node.inclusive, node.waiting


class Book:
    """A twin, with accounts of its own, of each node that is asked for."""

    def __init__(self, root: Node) -> None:
        self.twins: dict[Node, Node] = {}
        self._routes: dict[Routes, Routes] = {}
        self.root = self.twin(root)

    def twin(self, node: Node) -> Node:
        if node not in self.twins:
            for lacking in reversed([n for n in node.lineage() if n not in self.twins]):
                self._add(lacking)
        return self.twins[node]

    def _add(self, node: Node) -> None:
        twin = copy.copy(node)
        twin.parent = self.twins[node.parent] if node.parent else None
        twin.root = twin.parent.root if twin.parent else twin
        twin.children = []
        twin.accounts = tuple(Account(twin, account.phase) for account in node.accounts)
        twin.inclusive, twin.waiting = Account(twin, OUTSIDE), Account(twin, OUTSIDE)
        if self.twins.setdefault(node, twin) is twin and twin.parent:
            twin.parent.children.append(twin)

    def routes(self, routes: Routes) -> Routes:
        if routes not in self._routes:
            twins = Routes()
            for node in routes.nodes:
                twins.add(self.twin(node))
            self._routes.setdefault(routes, twins)
        return self._routes[routes]

    def add_to(self, nodes: dict[Node, Node], weight: float) -> None:
        """Add each twin's times to `nodes[its original]`, as later calls than the first."""
        for node, twin in list(self.twins.items()):
            total = nodes[node]
            total.output = total.output or twin.output
            targets = list(accounts_of(total))
            targets[FIRST] = targets[LATER]
            calls = dict.fromkeys(targets, 0)
            for account, target in zip(accounts_of(twin), targets, strict=True):
                calls[target] += account.calls
                target.host_s += account.host_s * weight
                target.lag_s += account.lag_s * weight
            for target, count in calls.items():
                target.calls += round(count * weight)


def copies(nodes: list[Node]) -> dict[Node, Node]:
    """A whole outline again, with what its accounts hold."""
    book = Book(nodes[0])
    for node in nodes:
        twin = book.twin(node)
        for account, same in zip(accounts_of(node), accounts_of(twin), strict=True):
            same.calls, same.host_s, same.lag_s = account.calls, account.host_s, account.lag_s
    for node in nodes:
        book.twins[node].first_place = book.twins[node.first_place]
    return {node: book.twins[node] for node in nodes}
