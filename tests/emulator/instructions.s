# Tile instructions as functions, for tests to call through ctypes.
.macro function name
  .globl \name
  .type \name, @function
\name:
.endm

function configure  # (config)
  ldtilecfg (%rdi)
  ret

function store_configuration  # (config)
  sttilecfg (%rdi)
  ret

function release
  tilerelease
  ret

# (sums, left, right), each 16 rows of 64 bytes. No two operands are addressed alike.
.macro product name, instruction
function \name
  mov $64, %eax
  mov $8, %r9d
  lea -4096(%rsi), %r8
  add $8, %rdx
  tileloadd (%rdi,%rax,1), %tmm0
  tileloadd 4096(%r8,%r9,8), %tmm1
  tileloaddt1 -8(%rdx,%rax,1), %tmm7
  \instruction %tmm7, %tmm1, %tmm0
  tilestored %tmm0, (%rdi,%r9,8)
  ret
.endm

product multiply_bf16, tdpbf16ps
product multiply_int8, tdpbssd
product multiply_uint8, tdpbuud

function square  # tdpbf16ps %tmm1, %tmm1, %tmm0, which the assembler refuses
  .byte 0xc4, 0xe2, 0x72, 0x5c, 0xc1
  ret

.section .note.GNU-stack, "", @progbits
