// A list of separate buffers, addressed as though it were one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace roundel {

struct Span {
  char* data;
  uint64_t end;  // Elements in this buffer and in all before it.
};

struct Spans {
  const Span* spans;
  size_t length;
  size_t width;  // Bytes in an element.

  uint64_t total() const { return length ? spans[length - 1].end : 0; }

  // Call visit(address, done, count) for each contiguous run of elements [start, start + count).
  template <class Visit>
  void walk(uint64_t start, uint64_t count, Visit visit) const {
    size_t low = 0, high = length;
    while (low < high) {
      size_t middle = (low + high) / 2;
      if (spans[middle].end <= start) low = middle + 1;
      else high = middle;
    }
    for (uint64_t done = 0; done < count; ++low) {
      uint64_t first = low ? spans[low - 1].end : 0, at = start + done;
      uint64_t run = spans[low].end - at < count - done ? spans[low].end - at : count - done;
      if (run) visit(spans[low].data + (at - first) * width, done, run);
      done += run;
    }
  }

  void read(uint64_t start, uint64_t count, char* to) const {
    walk(start, count, [&](char* data, uint64_t done, uint64_t run) {
      memcpy(to + done * width, data, run * width);
    });
  }

  void write(uint64_t start, uint64_t count, const char* from) const {
    walk(start, count, [&](char* data, uint64_t done, uint64_t run) {
      if (data != from + done * width) memcpy(data, from + done * width, run * width);
    });
  }
};

}  // namespace roundel
