// Runs a program's real tile instructions on a CPU without them: each raises SIGILL, and the
// handler carries it out. Preload it, or link it in. It needs AVX2, and prints its counts at exit.
//
// It also answers the request for the tile registers as Linux would, or with the error number in
// AMX_EMULATOR_REFUSAL. Where the real kernel grants them, the hardware runs and nothing is
// counted.
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>

#include "instruction.h"
#include "tile_unit.h"

namespace emulator {
namespace {

// Any other model would allocate on first use, inside the handler.
[[gnu::tls_model("initial-exec")]] constinit thread_local TileUnit unit;

std::atomic<bool> permitted;
std::atomic<size_t> configurations;
std::atomic<size_t> loads;
std::atomic<size_t> stores;
std::atomic<size_t> multiplies;

void require_encoding(bool valid) { fault_unless(valid, "#UD: an invalid encoding"); }

void execute(const Instruction& instruction) {
  const auto& [opcode, length, reg, vvvv, rm, has_sib, base, index] = instruction;
  fault_unless(
      permitted || opcode == Opcode::kConfigureOrRelease || opcode == Opcode::kStoreConfiguration,
      "#NM: the process has no permission to use the tiles");
  switch (opcode) {
    case Opcode::kConfigureOrRelease:
      require_encoding(reg == 0 && vvvv == 0 && rm.value_or(0) == 0);
      if (rm) return unit.release();
      ++configurations;
      return unit.configure(base + index);
    case Opcode::kStoreConfiguration:
      require_encoding(reg == 0 && vvvv == 0 && !rm);
      return unit.store_configuration(base + index);
    case Opcode::kZero:
      require_encoding(vvvv == 0 && rm == 0);
      return unit.zero(reg);
    case Opcode::kLoad:
    case Opcode::kStream:
      require_encoding(vvvv == 0 && has_sib);
      ++loads;
      return unit.load(reg, base, index);
    case Opcode::kStore:
      require_encoding(vvvv == 0 && has_sib);
      ++stores;
      return unit.store(reg, base, index);
    case Opcode::kMultiplyBf16:
    case Opcode::kMultiplyInt8:
      if (!rm) return require_encoding(false);
      ++multiplies;
      return opcode == Opcode::kMultiplyBf16 ? unit.multiply_bf16(reg, *rm, vvvv)
                                             : unit.multiply_int8(reg, *rm, vvvv);
  }
}

void on_illegal_instruction(int /*signal*/, siginfo_t* /*info*/, void* context) {
  gregset_t& registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  std::optional<Instruction> instruction = decode(registers);
  fault_unless(instruction.has_value(), "an illegal instruction that is not one of ours");
  // A signal costs more than a multiply, so take the tile instructions that follow too.
  for (; instruction; instruction = decode(registers)) {
    execute(*instruction);
    registers[REG_RIP] += static_cast<greg_t>(instruction->length);
  }
}

// Zero, or an error number. Linux looks at every thread's signal stack, and this at the caller's.
int refusal() {
  if (const char* number = std::getenv("AMX_EMULATOR_REFUSAL")) {
    return static_cast<int>(std::strtol(number, nullptr, 10));
  }
  constexpr size_t kSignalFrameBytes = 11 << 10;  // 8 KiB of tiles, and the vector registers
  stack_t stack{};
  sigaltstack(nullptr, &stack);
  return stack.ss_size > 0 && stack.ss_size < kSignalFrameBytes ? ENOSPC : 0;
}

long ask_kernel(long number, const long (&arguments)[6]) {
  asm volatile("mov %4, %%r10; mov %5, %%r8; mov %6, %%r9; syscall"
               : "+a"(number)
               : "D"(arguments[0]), "S"(arguments[1]), "d"(arguments[2]), "r"(arguments[3]),
                 "r"(arguments[4]), "r"(arguments[5])
               : "rcx", "r8", "r9", "r10", "r11", "memory");
  return number;
}

long answer(long number, const long (&arguments)[6]) {
  constexpr long kRequestPermission = 0x1023;
  constexpr long kTileData = 18;
  if (number != SYS_arch_prctl || arguments[0] != kRequestPermission || arguments[1] != kTileData) {
    return ask_kernel(number, arguments);
  }
  if (const int error = refusal()) return -error;
  ask_kernel(number, arguments);
  permitted = true;
  return 0;
}

[[gnu::constructor]] void install() {
  struct sigaction action{};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}

[[gnu::destructor]] void report() {
  if (configurations == 0) return;
  std::fprintf(stderr, "AMX emulator: %zu configurations, %zu loads, %zu stores, %zu multiplies\n",
               configurations.load(), loads.load(), stores.load(), multiplies.load());
}

}  // namespace
}  // namespace emulator

// Takes the place of libc's.
extern "C" long syscall(long number, ...) noexcept {
  long arguments[6];
  va_list list;
  va_start(list, number);
  for (long& argument : arguments) argument = va_arg(list, long);
  va_end(list);
  const long result = emulator::answer(number, arguments);
  constexpr long kLastError = 4095;
  if (result >= 0 || result < -kLastError) return result;
  errno = static_cast<int>(-result);
  return -1;
}
