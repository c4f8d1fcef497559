// A program built with GCC's AddressSanitizer refuses to start under any preload, lest that replace malloc.
// We replace only the loader's functions, and pass those on. ASAN_OPTIONS and a program's own defaults still
// win. NOLINTNEXTLINE(*reserved-identifier)
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "verify_asan_link_order=0";
}
