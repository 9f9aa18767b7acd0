#include <nanobind/stl/string_view.h>

#include "../dispatch.hpp"
#include "../errors.hpp"
#include "bindings.hpp"

using namespace weightsmith;

NB_MODULE(_native, m) {
  nb::exception<Corrupt>(m, "CorruptError");
  bind_lossless(m);
  bind_lossy(m);

  m.def("usable_kernels", [] {
    nb::list names;
    for (const Kernels* usable : usable_kernels()) names.append(usable->name);
    return names;
  });
  m.def("choose_kernels", choose_kernels);
}
