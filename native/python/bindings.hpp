// What the bindings share. They check sizes, release the GIL, and leave the rest to the coder.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace weightsmith {

namespace nb = nanobind;
using namespace nb::literals;

void bind_lossless(nb::module_& m);
void bind_lossy(nb::module_& m);

template <class T>
using Flat = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Bytes = Flat<const uint8_t>;
using Room = Flat<uint8_t>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

inline void check(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(fault);
}

// A large result takes its pages 2 MB at a time, as NumPy's arrays do: faults cost more than the coding.
inline void prefer_huge_pages([[maybe_unused]] uint8_t* data, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  const size_t skip = (0 - reinterpret_cast<uintptr_t>(data)) % 4096;
  madvise(data + skip, size - skip, MADV_HUGEPAGE);
#endif
}

// The bytes that `write(out)` makes in at most `room`. It runs without the GIL, and returns their size.
template <class Write>
nb::bytes written(size_t room, Write write) {
  nb::object whole = nb::steal(PyBytes_FromStringAndSize(nullptr, Py_ssize_t(room)));
  if (!whole.is_valid()) throw nb::python_error();
  uint8_t* const out = reinterpret_cast<uint8_t*>(PyBytes_AS_STRING(whole.ptr()));
  if (room >= 12 << 20) prefer_huge_pages(out, room);
  size_t size;
  {
    nb::gil_scoped_release unlocked;
    size = write(out);
  }
  PyObject* result = whole.release().ptr();
  if (_PyBytes_Resize(&result, Py_ssize_t(size)) != 0) throw nb::python_error();
  return nb::steal<nb::bytes>(result);
}

}  // namespace weightsmith
