/* Puts the code that runs in every process, as the library is loaded, side by side. Scattered, it costs a page
   fault for each 64 KiB that it touches, which is a quarter of what the library adds to a start. */
SECTIONS {
  .text.at_load : {
    *crtbegin*(.text)
    *(.text.startup .text.startup.*)
    *(.text.__gmon_start__ .text.*sweep_base_if_changed* .text.*at_exit* .text.*set_growth_switches_at_load*)
    *(.text.*next_definition* .text.*constant_init* .text.*mark_process_tree* .text.*scheduler_limit* .text.*SchedulerLimit*)
    *(.text._ZN8gpuguard11JobSettings* .text._ZN8gpuguard3Job* .text._ZN8gpuguard7Lineage*)
    *environment.cpp.o(.text._Z*) *image.cpp.o(.text._Z*) *real_loader.cpp.o(.text._Z*)
    *libpolicy.a:ancestry.cpp.o(.text._Z*) *libpolicy.a:container.cpp.o(.text._Z*) *libpolicy.a:files.cpp.o(.text._Z*)
    *libpolicy.a:job.cpp.o(.text._Z*) *libpolicy.a:process.cpp.o(.text._Z*) *libpolicy.a:text.cpp.o(.text._Z*)
    *(.text._ZNSt7__cxx1112basic_stringIc* .text._ZNKSt7__cxx1112basic_stringIc* .text._Znwm .text._ZdlPv*)
    *libc_nonshared.a:*(.text)
  }
} INSERT BEFORE .text;
