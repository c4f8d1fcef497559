// The two things that C++ cannot promise: an export with any signature, and a jump that keeps the caller.
#pragma once

#define GPUGUARD_ASM_FUNCTION(name, body)                                                    \
  asm(".pushsection .text\n.globl " #name "\n.type " #name ", %function\n.p2align 4\n" #name \
      ":\n"                                                                                  \
      ".cfi_startproc\n" body ".cfi_endproc\n.size " #name ", .-" #name "\n.popsection\n")

// clang-format off
#if defined(__x86_64__)

// Exports `name`, which jumps to the address in the variable `target`.
#define GPUGUARD_EXPORT_JUMP(name, target) \
  GPUGUARD_ASM_FUNCTION(name, "endbr64\n jmp *" #target "(%rip)\n")

// Exports `name`, which calls `router` with its two arguments and its return address, and
// jumps to the function that it returns.
#define GPUGUARD_EXPORT_ROUTED(name, router) \
  GPUGUARD_ASM_FUNCTION(name,                \
    "endbr64\n"                              \
    "sub $24, %rsp\n .cfi_adjust_cfa_offset 24\n" \
    "mov %rdi, (%rsp)\n mov %rsi, 8(%rsp)\n" \
    "mov 24(%rsp), %rdx\n"                   \
    "call " #router "\n"                     \
    "mov (%rsp), %rdi\n mov 8(%rsp), %rsi\n" \
    "add $24, %rsp\n .cfi_adjust_cfa_offset -24\n" \
    "jmp *%rax\n")

#elif defined(__aarch64__)

// "hint 34" is BTI C, in a spelling that older assemblers know.
#define GPUGUARD_EXPORT_JUMP(name, target) \
  GPUGUARD_ASM_FUNCTION(name, "hint 34\n adrp x16, " #target "\n ldr x16, [x16, :lo12:" #target "]\n br x16\n")

#define GPUGUARD_EXPORT_ROUTED(name, router) \
  GPUGUARD_ASM_FUNCTION(name,                \
    "hint 34\n"                              \
    "stp x29, x30, [sp, -32]!\n .cfi_def_cfa_offset 32\n .cfi_offset 29, -32\n .cfi_offset 30, -24\n" \
    "stp x0, x1, [sp, 16]\n"                 \
    "mov x2, x30\n"                          \
    "bl " #router "\n"                       \
    "mov x16, x0\n"                          \
    "ldp x0, x1, [sp, 16]\n"                 \
    "ldp x29, x30, [sp], 32\n .cfi_def_cfa_offset 0\n .cfi_restore 29\n .cfi_restore 30\n" \
    "br x16\n")

#else
#error "gpuguard supports x86-64 and aarch64"
#endif
// clang-format on
