// SiLU and exp by the polynomial that ships, and by gathers from a table of every bf16 value.
#include <bit>
#include <cmath>
#include <vector>

#include "kernels/common/math.h"

namespace {

using namespace amx::portable;  // The default namespace; the flags choose the instruction set.

template <class Function>
std::vector<uint16_t> tabulate(const Function& function) {
  std::vector<uint16_t> table(65536 + 1);  // The last gather reads one entry further.
  for (uint32_t bits = 0; bits < 65536; ++bits) {
    const auto exact = static_cast<float>(function(double{std::bit_cast<float>(bits << 16)}));
    table[bits] = static_cast<uint16_t>((std::bit_cast<uint32_t>(exact) + 0x8000) >> 16);
  }
  return table;
}

HWY_INLINE Floats look_up(const uint16_t* table, Floats x) {
  const auto index = hn::ShiftRight<16>(hn::BitCast(kU32, x) + hn::Set(kU32, 0x8000));
  const Ints entry = hn::GatherOffset(kI32, reinterpret_cast<const int32_t*>(table),
                                      hn::BitCast(kI32, index + index));
  return hn::BitCast(kF32, hn::ShiftLeft<16>(entry));
}

template <class Function>
void apply(const float* x, float* y, size_t count, size_t repeats, const Function& function) {
  for (size_t repeat = 0; repeat < repeats; ++repeat) {
    for_each_slot(count, [&](auto at) { at.store(function(at.load(x)), y); });
    asm volatile("" : : : "memory");  // Every repeat is to be computed.
  }
}

}  // namespace

extern "C" {

void silu_polynomial(const float* x, float* y, size_t count, size_t repeats) {
  apply(x, y, count, repeats, [](Floats v) { return silu(v); });
}

void exp2_polynomial(const float* x, float* y, size_t count, size_t repeats) {
  apply(x, y, count, repeats, [](Floats v) { return exp2_decay(v); });
}

void silu_table(const float* x, float* y, size_t count, size_t repeats) {
  static const auto table = tabulate([](double v) { return v / (1 + std::exp(-v)); });
  apply(x, y, count, repeats, [data = table.data()](Floats v) { return look_up(data, v); });
}

void exp2_table(const float* x, float* y, size_t count, size_t repeats) {
  static const auto table = tabulate([](double v) { return std::exp2(v); });
  apply(x, y, count, repeats, [data = table.data()](Floats v) { return look_up(data, v); });
}
}
