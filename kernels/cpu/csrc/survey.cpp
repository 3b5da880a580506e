// Fill the optimizer's table straight from lists of tensors. See survey.py.
#include <algorithm>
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

INLINE void prefetch_lines(void* start, int count) {
  for (int i = 0; i < count; ++i) __builtin_prefetch(static_cast<char*>(start) + 64 * i);
}

struct Python {
  const Exchange* exchange;
  intptr_t (*length)(void* list);
  void* (*item)(void* list, intptr_t index);
  void* (*data)(void* bytearray);
  void* (*call)(void* function, void* argument);
  void (*release)(void* object);
  void *tensor, *parameter, *nothing, *is_neg, *no;
  intptr_t type_offset, impl_offset;  // In a tensor's object. The second is zero if unknown.

  static void* follow(void* object, intptr_t offset) {
    return *reinterpret_cast<void**>(static_cast<char*>(object) + offset);
  }

  bool is_plain_tensor(void* object) const {
    void* type = follow(object, type_offset);
    return type == tensor || type == parameter;
  }

  bool is_negated(void* tensor) const {
    void* answer = call(is_neg, tensor);
    release(answer);
    return answer != no;
  }

  // A tensor's object leads to its TensorImpl, whose third word leads to its storage. Waiting for
  // each in turn would take most of the survey's time. A wrong guess at the last is harmless.
  INLINE void prefetch(void* later, void* sooner) const {
    if (!impl_offset) return;
    if (later) prefetch_lines(follow(later, impl_offset), 4);
    if (sooner) prefetch_lines(follow(follow(sooner, impl_offset), 16), 2);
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
  // Merging suits addresses, which come in runs.
  std::stable_sort(spans.begin(), spans.end(), [](auto& a, auto& b) { return a.start < b.start; });
  uintptr_t furthest = 0, furthest_written = 0;
  for (const Span& span : spans) {
    if (span.start < (span.written ? furthest : furthest_written)) return true;
    furthest = std::max(furthest, span.end);
    if (span.written) furthest_written = span.end;
  }
  return false;
}

}  // namespace

// Returns whether all was ordinary. `table` and `kinds` are bytearrays of zeros.
extern "C" bool puremoe_survey(const Python& python, void* columns, void* table, void* kinds) {
  if (python.exchange->major != 1 || !python.exchange->view) return false;
  Leaf* leaves = static_cast<Leaf*>(python.data(table));
  uint32_t* kind = static_cast<uint32_t*>(python.data(kinds));
  const i64 count = python.length(python.item(columns, GRAD));

  constexpr int AHEAD = 2 * COLUMNS;
  std::vector<void*> tensors(count * COLUMNS + 2 * AHEAD);
  i64 present = 0;
  for (int c = GRAD; c < COLUMNS; ++c) {
    void* list = python.item(columns, c);
    const i64 length = python.length(list);
    if (length != count && (length || c <= PARAM)) return false;
    for (i64 i = 0; i < length; ++i) {
      void* object = python.item(list, i);
      if (object == python.nothing && c > PARAM) continue;
      if (!python.is_plain_tensor(object)) return false;
      tensors[i * COLUMNS + c] = object, ++present;
    }
  }

  std::vector<Span> spans;
  spans.reserve(present);
  for (i64 i = 0, at = 0, end = 0; i < count; ++i) {
    View grad = {}, x;
    for (int c = GRAD; c < COLUMNS; ++c, ++at) {
      python.prefetch(tensors[at + 2 * AHEAD], tensors[at + AHEAD]);
      if (!tensors[at]) continue;
      if (python.exchange->view(tensors[at], &x)) return false;
      if (c == GRAD) grad = x;
      const i64 size = leaves[i].size = dense_size(x);
      if (size < 0 || (size && !x.data)) return false;
      if (!std::equal(x.shape, x.shape + x.ndim, grad.shape, grad.shape + grad.ndim)) return false;
      // DLPack cannot see a lazy negation. That is a conjugate's imaginary part, so it is strided
      // unless it has one element.
      if (size == 1 && python.is_negated(tensors[at])) return false;

      char* start = x.data + x.byte_offset;
      leaves[i].inputs[c] = start;
      if (c != GRAD) leaves[i].outputs[c - 1] = start;
      const uintptr_t address = uintptr_t(start);
      if (size) spans.push_back({address, address + size * x.bits / 8, c != GRAD});
      kind[at] = uint32_t(x.device_index) << 24 | x.device_type << 16 | x.code << 8 | x.bits;
    }
    leaves[i].end = end += leaves[i].size;
  }
  return !overlap(spans);
}
