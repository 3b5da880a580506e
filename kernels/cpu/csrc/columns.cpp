// List the leaves of several trees side by side. See columns.py.
#include <cstdint>

namespace {

constexpr int MOST_TREES = 8, DEEPEST = 64;

struct Python {
  intptr_t (*length)(void* container);
  void* (*list_item)(void* list, intptr_t index);
  void* (*tuple_item)(void* tuple, intptr_t index);
  void* (*dict_item)(void* dict, void* key);
  void* (*keys)(void* dict);
  int (*sort)(void* list);
  int (*append)(void* list, void* item);
  void (*release)(void* object);
  void *tensor, *parameter, *dict, *list, *tuple, *none;  // Types.
  void* nothing;                                          // The empty tuple.
  intptr_t type_offset;

  void* type(void* object) const {
    return *reinterpret_cast<void**>(static_cast<char*>(object) + type_offset);
  }
};

struct Walk {
  const Python& python;
  int count;
  void* columns[MOST_TREES];

  // `nodes` has what each tree holds in one place.
  bool visit(void* const* nodes, int depth) const {
    void* const type = python.type(nodes[0]);
    if (type == python.tensor || type == python.parameter) {
      for (int t = 0; t < count; ++t)
        if (python.append(columns[t], nodes[t])) return false;
      return true;
    }
    for (int t = 1; t < count; ++t)
      if (python.type(nodes[t]) != type) return false;
    if (type == python.none) return true;
    if (depth == DEEPEST) return false;
    if (type == python.list) return visit_children(nodes, depth, python.list_item);
    if (type == python.tuple) return visit_children(nodes, depth, python.tuple_item);
    if (type != python.dict) return false;

    void* const keys = python.keys(nodes[0]);
    const auto child = [&](void* dict, intptr_t i) {
      return python.dict_item(dict, python.list_item(keys, i));
    };
    const bool matches = keys && !python.sort(keys) && visit_children(nodes, depth, child);
    python.release(keys);
    return matches;
  }

  template <class Child> bool visit_children(void* const* nodes, int depth, Child child) const {
    const intptr_t length = python.length(nodes[0]);
    for (int t = 1; t < count; ++t)
      if (python.length(nodes[t]) != length) return false;
    for (intptr_t i = 0; i < length; ++i) {
      void* children[MOST_TREES];
      for (int t = 0; t < count; ++t)
        if (!(children[t] = child(nodes[t], i))) return false;
      if (!visit(children, depth + 1)) return false;
    }
    return true;
  }
};

}  // namespace

// Returns whether the trees are plain and match. `columns` has an empty list for each of them.
extern "C" bool puremoe_columns(const Python& python, void* trees, void* columns) {
  Walk walk = {python, 0, {}};
  void* roots[MOST_TREES];
  for (intptr_t t = 0, given = python.length(trees); t < given; ++t) {
    void* const root = python.list_item(trees, t);
    if (t > 0 && root == python.nothing) continue;
    if (walk.count == MOST_TREES) return false;
    roots[walk.count] = root, walk.columns[walk.count++] = python.list_item(columns, t);
  }
  return walk.count && walk.visit(roots, 0);
}
