// The Python module `_native`: weight packing, the choice of back end, and what the tuner needs.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <chrono>
#include <numeric>
#include <tuple>

#include "bindings/schemas.h"
#include "kernels/error.h"
#include "kernels/isa.h"
#include "kernels/pack_codes.h"
#include "kernels/thread_pool.h"
#include "kernels/tuning_file.h"

namespace amx {
namespace {

namespace py = pybind11;
using namespace pybind11::literals;

using FloatArray = py::array_t<float, py::array::c_style | py::array::forcecast>;
using ByteArray = py::array_t<uint8_t, py::array::c_style>;
// rows, columns, depth, and whether the weights stay
using BlockingTuple = std::tuple<size_t, size_t, size_t, bool>;

// On a cache line, as a session's tensors are. In numpy's own arrays each vector straddles two.
template <class Array>
Array aligned_array(const std::vector<size_t>& shape) {
  const size_t count = std::reduce(shape.begin(), shape.end(), size_t{1}, std::multiplies());
  Array room(static_cast<py::ssize_t>(count + kCacheLine));
  const auto address = reinterpret_cast<uintptr_t>(room.data());
  const size_t skipped = (round_up(address, kCacheLine) - address) / room.itemsize();
  return Array(shape, room.data() + skipped, room);
}

Matrix<const float> as_matrix(const FloatArray& array) {
  require(array.ndim() == 2, "expected a matrix, not ", array.ndim(), " dimensions");
  return {array.data(), static_cast<size_t>(array.shape(0)), static_cast<size_t>(array.shape(1))};
}

PackedWeights as_weights(const ByteArray& array) {
  return PackedWeights(std::as_bytes(std::span(array.data(), array.size())));
}

Blocking as_blocking(const BlockingTuple& tuple) {
  const auto [rows, columns, depth, weights_stay] = tuple;
  require(rows > 0 && columns > 0 && depth > 0, "a block cannot be empty");
  return {rows, columns, depth,
          weights_stay ? LoopOrder::kWeightsStay : LoopOrder::kActivationsStay};
}

size_t packed_size(size_t outputs, size_t inputs, std::string_view format, bool gated) {
  require(!gated || outputs % 2 == 0, "gate and up must have as many rows as each other");
  return WeightLayout({gated ? outputs / 2 : outputs, inputs, parse_weight_format(format), gated})
      .size;
}

ByteArray pack(const FloatArray& array, std::string_view format, bool gated,
               const std::optional<FloatArray>& scales) {
  const Matrix<const float> weights = as_matrix(array);
  const size_t size = packed_size(weights.rows, weights.columns, format, gated);
  auto packed = aligned_array<ByteArray>({size});
  const std::span bytes = std::as_writable_bytes(std::span(packed.mutable_data(), size));
  const WeightShape shape{gated ? weights.rows / 2 : weights.rows, weights.columns,
                          parse_weight_format(format), gated};
  {
    const py::gil_scoped_release unlocked;
    if (scales) {
      pack_codes(weights, std::span(scales->data(), scales->size()), shape, bytes);
    } else {
      pack_weights(weights, shape, bytes);
    }
  }
  return packed;
}

std::vector<std::pair<std::string_view, std::string>> isa_report() {
  std::vector<std::pair<std::string_view, std::string>> report;
  for (const Isa& isa : list_isas()) report.emplace_back(isa.name, isa.obstacle());
  return report;
}

// What a back end multiplies in, for each format of weights and for "attention".
std::map<std::string_view, std::string_view> isa_types(std::string_view name) {
  const Isa& isa = find_isa(name);
  return {{"bf16", isa.bf16_weights_as},
          {"int8", isa.int8_weights_as},
          {"int4", isa.int8_weights_as},
          {"attention", isa.attention_as}};
}

// What a session would warn of.
std::vector<std::string> notices() {
  const auto& [isa, notice] = select_isa();
  std::vector<std::string> all{notice, load_tuning(isa.name).notice};
  std::erase(all, "");
  return all;
}

std::tuple<size_t, size_t, std::string_view> describe_weights(const ByteArray& array) {
  const PackedWeights weights = as_weights(array);
  return {weights.columns(), weights.inputs, name_of(weights.format)};
}

FloatArray unpack(const ByteArray& array) {
  const PackedWeights weights = as_weights(array);
  const size_t rows = (weights.gated ? 2 : 1) * weights.outputs;
  FloatArray plain({rows, weights.inputs});
  for (size_t row = 0; row < rows; ++row) unpack_row(weights, row, plain.mutable_data(row));
  return plain;
}

BlockingTuple default_blocking(const ByteArray& array, size_t rows) {
  const PackedWeights weights = as_weights(array);
  const KernelShape kernel = select_isa().isa.backend()->kernel_shape(weights.format, rows);
  const Blocking blocking = choose_blocking({}, kernel, shared_caches(), weights, rows);
  return {blocking.rows, blocking.columns, blocking.depth,
          blocking.order == LoopOrder::kWeightsStay};
}

// Multiplies x by each of `matrices`, which have one shape. Returns each product's seconds, and the
// last product with all its columns.
std::pair<std::vector<double>, FloatArray> time_products(const FloatArray& array,
                                                         const std::vector<ByteArray>& matrices,
                                                         size_t threads,
                                                         std::optional<BlockingTuple> blocking) {
  Matrix<const float> x = as_matrix(array);
  auto input = aligned_array<FloatArray>({x.rows, x.columns});
  std::copy_n(x.data, array.size(), input.mutable_data());
  x.data = input.data();
  require(!matrices.empty(), "there are no weights");
  const PackedWeights first = as_weights(matrices.front());
  Tuning tuning;
  if (blocking) tuning[GemmKey::of(first, x.rows)] = as_blocking(*blocking);
  auto product = aligned_array<FloatArray>({x.rows, first.columns()});
  const Matrix<float> out{product.mutable_data(), x.rows, first.columns()};
  std::fill(out[0], out[out.rows], 0.0F);  // Its pages are then not touched on the clock.

  const Backend* backend = select_isa().isa.backend();
  const ThreadPool pool(threads);
  std::vector<double> seconds;
  for (const ByteArray& matrix : matrices) {
    const PackedWeights weights = as_weights(matrix);
    require(weights.inputs == x.columns && weights.columns() == out.columns, "the shapes disagree");
    const auto start = std::chrono::steady_clock::now();
    backend->run(LinearJob{.x = x, .linear = {weights}, .out = out}, {pool, tuning});
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return {seconds, product};
}

// The text of a tuning file: what the present one holds, with these (weights, rows, blocking).
std::string updated_tuning(
    const std::vector<std::tuple<ByteArray, size_t, BlockingTuple>>& entries) {
  const std::string_view isa = select_isa().isa.name;
  Tuning tuning = load_tuning(isa).tuning;
  for (const auto& [weights, rows, blocking] : entries) {
    tuning[GemmKey::of(as_weights(weights), rows)] = as_blocking(blocking);
  }
  return format_tuning(isa, tuning);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  bind_schemas(module);

  module.def("pack_weights", &pack, "weights"_a, "format"_a, "gated"_a = false,
             "scales"_a = py::none());
  module.def("unpack_weights", &unpack, "packed"_a);
  module.def("packed_size", &packed_size, "outputs"_a, "inputs"_a, "format"_a, "gated"_a = false);
  module.def("describe_weights", &describe_weights, "packed"_a);

  module.def("isa_report", &isa_report);
  module.def("isa_types", &isa_types, "name"_a);
  module.def("notices", &notices);
  module.def("selected_isa", [] { return select_isa().isa.name; });

  module.attr("TUNED_ROWS") = kTunedRows;
  module.attr("SLAB_ROWS") = kSlabRows;
  module.def("default_blocking", &default_blocking, "packed"_a, "rows"_a);
  module.def("time_products", &time_products, "x"_a, "matrices"_a, "threads"_a,
             "blocking"_a = py::none());
  module.def("tuning_path", [] { return tuning_path(select_isa().isa.name); });
  module.def("updated_tuning", &updated_tuning, "entries"_a);
}

}  // namespace amx
