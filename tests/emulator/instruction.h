// Decodes one tile instruction: a three-byte VEX prefix for map 0F38, an opcode and its operands.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>

namespace emulator {

// The opcode, then the prefix that VEX implies: none, 66, F3 or F2.
enum class Opcode : uint16_t {
  kConfigureOrRelease = 0x490,  // LDTILECFG, TILERELEASE
  kStoreConfiguration = 0x491,  // STTILECFG
  kZero = 0x493,                // TILEZERO
  kStream = 0x4b1,              // TILELOADDT1
  kStore = 0x4b2,               // TILESTORED
  kLoad = 0x4b3,                // TILELOADD
  kMultiplyBf16 = 0x5c2,        // TDPBF16PS
  kMultiplyInt8 = 0x5e3,        // TDPBSSD
};

struct Instruction {
  Opcode opcode;
  size_t length = 5;
  size_t reg = 0;
  size_t vvvv = 0;
  std::optional<size_t> rm = std::nullopt;  // unless the operand is in memory, at base + index
  bool has_sib = false;
  std::byte* base = nullptr;
  ptrdiff_t index = 0;
};

// Nothing, unless the instruction pointer is at one of the opcodes above.
inline std::optional<Instruction> decode(const gregset_t& registers) {
  const auto* code = std::bit_cast<const uint8_t*>(registers[REG_RIP]);
  // W and L are zero in every tile instruction.
  if (code[0] != 0xc4 || (code[1] & 0x1f) != 2 || (code[2] & 0x84) != 0) return {};
  const auto opcode = static_cast<Opcode>(code[3] << 4 | (code[2] & 3));
  using enum Opcode;
  constexpr Opcode kKnown[] = {
      kConfigureOrRelease, kStoreConfiguration, kZero, kStream, kStore, kLoad,
      kMultiplyBf16,       kMultiplyInt8};
  if (std::ranges::count(kKnown, opcode) == 0) return {};

  // VEX holds each register number's fourth bit, inverted.
  const auto extended = [&](int bits, int vex_bit) -> size_t {
    return (bits & 7) | (~code[1] >> vex_bit & 1) << 3;
  };
  const auto value = [&](size_t number) {
    constexpr int kOrder[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                              REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                              REG_R12, REG_R13, REG_R14, REG_R15};
    return registers[kOrder[number]];
  };

  Instruction instruction{
      .opcode = opcode, .reg = extended(code[4] >> 3, 7), .vvvv = ~size_t{code[2]} >> 3 & 15};
  const int mod = code[4] >> 6;
  size_t base = extended(code[4], 5);
  if (mod == 3) {
    instruction.rm = base;
    return instruction;
  }

  instruction.has_sib = base % 8 == 4;
  if (instruction.has_sib) {
    const uint8_t sib = code[instruction.length++];
    const size_t index = extended(sib >> 3, 6);
    instruction.index = index == 4 ? 0 : value(index) << (sib >> 6);
    base = extended(sib, 5);
  }
  const bool has_base = mod != 0 || base % 8 != 5;
  int32_t displacement = 0;
  if (mod == 1) {
    displacement = (code[instruction.length++] ^ 0x80) - 0x80;
  } else if (mod == 2 || !has_base) {
    std::memcpy(&displacement, code + instruction.length, sizeof displacement);
    instruction.length += sizeof displacement;
  }
  const greg_t next = registers[REG_RIP] + static_cast<greg_t>(instruction.length);
  const greg_t origin = has_base ? value(base) : instruction.has_sib ? 0 : next;
  instruction.base = std::bit_cast<std::byte*>(origin + displacement);
  return instruction;
}

}  // namespace emulator
