// Fill the optimizer's table straight from lists of tensors. See survey.py.
#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "../../gpu/csrc/adam.cuh"

namespace {

INLINE void* follow(void* object, intptr_t offset) {
  return *reinterpret_cast<void**>(static_cast<char*>(object) + offset);
}

INLINE void prefetch_lines(void* start, int count) {
  for (int i = 0; i < count; ++i) __builtin_prefetch(static_cast<char*>(start) + 64 * i);
}

struct View {
  char* data;
  int64_t ndim, size;
  const int64_t* shape;
  int32_t device_type, device_index, dtype;
};

// Functions of torch's stable C interface. Each of the first returns nonzero if it fails.
struct Torch {
  template <class T> using Get = int32_t (*)(void* handle, T* out);
  Get<int32_t> layout, device_type, device_index, dtype;
  Get<int64_t> ndim, size;
  Get<const int64_t*> shape;
  Get<char*> data;
  Get<bool> is_contiguous;
  size_t (*element_bytes)(int32_t dtype);
  intptr_t strided, cpu, cuda;

  // False unless the tensor's values lie in order, in memory that has addresses.
  bool view(void* handle, View& x) const {
    int32_t its_layout;
    bool in_order;
    if (layout(handle, &its_layout) || its_layout != strided) return false;
    if (device_type(handle, &x.device_type) || (x.device_type != cpu && x.device_type != cuda))
      return false;
    return !(device_index(handle, &x.device_index) || dtype(handle, &x.dtype) ||
             ndim(handle, &x.ndim) || shape(handle, &x.shape) || size(handle, &x.size) ||
             is_contiguous(handle, &in_order) || data(handle, &x.data)) &&
           in_order && (x.data || !x.size);
  }
};

struct Python {
  intptr_t (*length)(void* list);
  void* (*item)(void* list, intptr_t index);
  void* (*data)(void* bytearray);
  void* (*call)(void* function, void* argument);
  void (*release)(void* object);
  void *tensor, *parameter, *nothing, *is_neg, *no;
  intptr_t type_offset, impl_offset;  // In a tensor's object.
  Torch torch;

  bool is_plain_tensor(void* object) const {
    void* type = follow(object, type_offset);
    return type == tensor || type == parameter;
  }

  // A handle is the address of a pointer to a TensorImpl.
  void* handle(void* tensor) const { return static_cast<char*>(tensor) + impl_offset; }

  bool is_negated(void* tensor) const {
    void* answer = call(is_neg, tensor);
    release(answer);
    return answer != no;
  }

  // A tensor's object leads to its TensorImpl, whose third word leads to its storage. Waiting for
  // each in turn would take most of the survey's time. A wrong guess at the last is harmless.
  INLINE void prefetch(void* later, void* sooner) const {
    if (later) prefetch_lines(follow(later, impl_offset), 4);
    if (sooner) prefetch_lines(follow(follow(sooner, impl_offset), 16), 2);
  }
};

struct Span {
  uintptr_t start, bytes : 63, written : 1;
};

// A radix sort on the bits in which the starts differ. Comparing them is slower, since no branch
// on an address can be predicted.
void sort_by_start(std::vector<Span>& spans) {
  constexpr uintptr_t DIGIT = 255;
  uintptr_t differing = 0;
  for (const Span& span : spans) differing |= span.start ^ spans[0].start;
  std::vector<Span> sorted(spans.size());
  while (differing) {
    const int shift = __builtin_ctzll(differing);
    uint32_t places[DIGIT + 1] = {};
    for (const Span& span : spans) ++places[span.start >> shift & DIGIT];
    std::exclusive_scan(places, std::end(places), places, 0u);
    for (const Span& span : spans) sorted[places[span.start >> shift & DIGIT]++] = span;
    spans.swap(sorted);
    differing &= ~(DIGIT << shift);
  }
}

bool overlap(std::vector<Span>& spans) {
  sort_by_start(spans);
  uintptr_t furthest = 0, furthest_written = 0;
  for (const Span& span : spans) {
    if (span.start < (span.written ? furthest : furthest_written)) return true;
    const uintptr_t end = span.start + span.bytes;
    furthest = std::max(furthest, end);
    furthest_written = span.written ? end : furthest_written;
  }
  return false;
}

}  // namespace

// Returns whether all was ordinary. `table` and `kinds` are bytearrays of zeros.
extern "C" bool puremoe_survey_leaves(const Python& python, void* columns, void* table,
                                      void* kinds) {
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
      if (!python.torch.view(python.handle(tensors[at]), x)) return false;
      if (c == GRAD) grad = x;
      if (x.ndim != grad.ndim) return false;
      for (int axis = 0; axis < x.ndim; ++axis)
        if (x.shape[axis] != grad.shape[axis]) return false;
      // The C interface cannot see a lazy negation. That is a conjugate's imaginary part, so it is
      // strided unless it has one element.
      if (x.size == 1 && python.is_negated(tensors[at])) return false;

      leaves[i].inputs[c] = x.data;
      if (c != GRAD) leaves[i].outputs[c - 1] = x.data;
      const uintptr_t bytes = x.size * python.torch.element_bytes(x.dtype);
      if (bytes) spans.push_back({uintptr_t(x.data), bytes, c != GRAD});
      kind[at] = uint32_t(x.device_index) << 24 | x.device_type << 16 | x.dtype << 1 | 1;
    }
    leaves[i].end = end += leaves[i].size = grad.size;
  }
  return !overlap(spans);
}
