// Fill the optimizer's table straight from lists of tensors. See survey.py.
#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "../../gpu/csrc/adam.cuh"

namespace {

// DLTensor and the start of DLPackExchangeAPI, as version 1 of the DLPack standard lays them out.
struct View {
  char* data;
  int32_t device_type, device_index, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*view)(void* tensor, View* out);
};

struct Python {
  const Exchange* exchange;
  intptr_t (*length)(void* list);
  void* (*item)(void* list, intptr_t index);
  void* (*type_of)(void* object);
  void (*release)(void* object);
  void *tensor, *parameter, *nothing;

  bool is_plain_tensor(void* object) const {
    void* type = type_of(object);
    release(type);
    return type == tensor || type == parameter;
  }
};

struct Span {
  uintptr_t start, end;
  bool written;
};

// The number of elements, or -1 if they are not contiguous.
i64 dense_size(const View& x) {
  if (std::count(x.shape, x.shape + x.ndim, 0)) return 0;
  i64 size = 1;
  for (int axis = x.ndim; axis--; size *= x.shape[axis])
    if (x.strides && x.shape[axis] > 1 && x.strides[axis] != size) return -1;
  return size;
}

bool overlap(std::vector<Span>& spans) {
  std::sort(spans.begin(), spans.end(), [](auto& a, auto& b) { return a.start < b.start; });
  uintptr_t furthest = 0, furthest_written = 0;
  for (const Span& span : spans) {
    if (span.start < (span.written ? furthest : furthest_written)) return true;
    furthest = std::max(furthest, span.end);
    if (span.written) furthest_written = span.end;
  }
  return false;
}

}  // namespace

// Returns the number of kinds, or 0 if anything is out of the ordinary.
extern "C" i64 puremoe_survey(const Python& python, void* columns, i64 count, Leaf* leaves,
                              i64* kinds) {
  if (python.exchange->major != 1 || !python.exchange->view) return 0;
  std::vector<std::array<i64, COLUMNS>> seen;
  std::vector<Span> spans;
  spans.reserve(count * COLUMNS);

  void* lists[COLUMNS];
  i64 lengths[COLUMNS];
  for (int c = GRAD; c < COLUMNS; ++c)
    lengths[c] = python.length(lists[c] = python.item(columns, c));

  for (i64 i = 0; i < count; ++i) {
    std::array<i64, COLUMNS> kind = {};
    View grad = {}, x;
    for (int c = GRAD; c < COLUMNS; ++c) {
      void* object = i < lengths[c] ? python.item(lists[c], i) : python.nothing;
      if (object == python.nothing && c > PARAM) continue;
      if (i + 8 < lengths[c]) __builtin_prefetch(python.item(lists[c], i + 8));
      if (!python.is_plain_tensor(object) || python.exchange->view(object, &x)) return 0;
      if (c == GRAD) grad = x;
      const i64 size = leaves[i].size = dense_size(x);
      if (size < 0 || (size && !x.data)) return 0;
      if (!std::equal(x.shape, x.shape + x.ndim, grad.shape, grad.shape + grad.ndim)) return 0;

      char* start = x.data + x.byte_offset;
      leaves[i].inputs[c] = start;
      if (c != GRAD) leaves[i].outputs[c - 1] = start;
      const uintptr_t address = uintptr_t(start);
      if (size) spans.push_back({address, address + size * x.bits / 8, c != GRAD});
      kind[c] = i64(x.device_index) << 32 | x.device_type << 16 | x.code << 8 | x.bits;
    }
    kinds[i] = std::find(seen.begin(), seen.end(), kind) - seen.begin();
    if (kinds[i] == i64(seen.size())) seen.push_back(kind);
  }
  return overlap(spans) ? 0 : seen.size();
}
