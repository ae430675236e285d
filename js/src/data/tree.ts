/** A table's rows as a tree: each row is followed by the deeper ones beneath it. */

import type { TableRow } from "./protocol";

/** The rows directly beneath each. The roots are beneath `undefined`. */
export function childrenOf(rows: TableRow[]): Map<TableRow | undefined, TableRow[]> {
  const children = new Map<TableRow | undefined, TableRow[]>();
  const path: TableRow[] = [];
  for (const row of rows) {
    while (path.length > 0 && (path.at(-1)!.depth ?? 0) >= (row.depth ?? 0)) path.pop();
    if (!children.has(path.at(-1))) children.set(path.at(-1), []);
    children.get(path.at(-1))!.push(row);
    path.push(row);
  }
  return children;
}

/** The rows that are not beneath a closed one. With `compare`, siblings are sorted. */
export function unfolded(
  rows: TableRow[],
  isOpen: (row: TableRow) => boolean,
  compare?: (a: TableRow, b: TableRow) => number,
): TableRow[] {
  const children = childrenOf(rows);
  const beneath = (parent?: TableRow): TableRow[] => {
    const own = children.get(parent) ?? [];
    return (compare ? own.sort(compare) : own).flatMap((row) =>
      isOpen(row) ? [row, ...beneath(row)] : [row],
    );
  };
  return beneath();
}
