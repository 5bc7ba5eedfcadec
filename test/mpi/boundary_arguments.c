// boundary-arguments LIBRARY MAJOR MINOR FUNCTION...: calls each function of a DAT library with
// null, zero and boundary arguments, on the entry "dapple". It prints "CALL: TYPE" for each call,
// where TYPE is that of the return code, or "crash". Each function runs in a child of its own.
#include <dat2/udat.h>
#include <dlfcn.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef uintptr_t Word;
enum { max_word_count = 13 };
typedef DAT_RETURN Function(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word,
                            Word);

static void* library;
static Word major, minor;
static char entry_name[] = "dapple";

static DAT_RETURN call_words(const char* name, const Word words[max_word_count]) {
  Function* function = dlsym(library, name);
  return function(words[0], words[1], words[2], words[3], words[4], words[5], words[6], words[7],
                  words[8], words[9], words[10], words[11], words[12]);
}

/// The arguments that are not given are zero.
#define CALL(name, ...) call_words(name, (Word[max_word_count]){__VA_ARGS__})

/// The label is written first, so that the parent can complete the line after a crash.
#define PRINT_RESULT(name, ...)                                             \
  do {                                                                      \
    dprintf(STDOUT_FILENO, "%s(%s): ", name, #__VA_ARGS__);                 \
    dprintf(STDOUT_FILENO, "%#x\n", DAT_GET_TYPE(CALL(name, __VA_ARGS__))); \
  } while (false)

static Word open_adapter(void) {
  Word evd = 0;
  Word ia = 0;
  if (CALL("dat_ia_openv", (Word)entry_name, 8, (Word)&evd, (Word)&ia, major, minor)) abort();
  return ia;
}

/// Creates a valid first argument for the function.
static Word create_handle(const char* name) {
  static char buffer[64];
  const Word ia = open_adapter();
  Word pz = 0;
  Word evd = 0;
  Word handle = ia;
  const Word output = (Word)&handle;
  CALL("dat_pz_create", ia, (Word)&pz);
  CALL("dat_evd_create", ia, 8, 0, DAT_EVD_CR_FLAG | DAT_EVD_SOFTWARE_FLAG, (Word)&evd);
  if (strstr(name, "_rmr_create")) return pz;
  if (strstr(name, "_create") || strstr(name, "_sync_")) return ia;
  if (strstr(name, "_pz_")) return pz;
  if (strstr(name, "_evd_")) return evd;
  if (strstr(name, "_cno_")) CALL("dat_cno_create", ia, 0, 0, output);
  if (strstr(name, "_ep_")) CALL("dat_ep_create", ia, pz, 0, 0, 0, 0, output);
  if (strstr(name, "_psp_")) CALL("dat_psp_create", ia, 4000, evd, DAT_PSP_CONSUMER_FLAG, output);
  if (strstr(name, "_rmr_")) CALL("dat_rmr_create", pz, output);
  if (strstr(name, "_srq_"))
    CALL("dat_srq_create", ia, pz, (Word) & (DAT_SRQ_ATTR){8, 1, 0}, output);
  if (strstr(name, "_lmr_")) {
    // DAT 2.0 has the address type, which is 0, where 1.2 has the output.
    CALL("dat_lmr_create", ia, DAT_MEM_TYPE_VIRTUAL, (Word)buffer, 0, sizeof buffer, pz,
         DAT_MEM_PRIV_ALL_FLAG, major == 1 ? output : 0, major == 1 ? 0 : output);
  }
  return handle;
}

static void try_registry_list(const char* name) {
  Word count_storage = 0;
  DAT_PROVIDER_INFO info;
  const Word count = (Word)&count_storage;
  const Word list = (Word)(DAT_PROVIDER_INFO*[]){&info};
  const Word null_items = (Word)(DAT_PROVIDER_INFO*[]){nullptr};
  PRINT_RESULT(name, 1, count, list);
  PRINT_RESULT(name, 0, count, list);
  PRINT_RESULT(name, 0, count, 0);
  PRINT_RESULT(name, 1, count, 0);
  PRINT_RESULT(name, 1, count, null_items);
  PRINT_RESULT(name, -1, count, list);
  PRINT_RESULT(name, 1, 0, list);
}

static void try_open(const char* name) {
  static char text[DAT_NAME_MAX_LENGTH + 1];
  memset(text, 'x', DAT_NAME_MAX_LENGTH);
  Word storage[2] = {};
  const Word evd = (Word)&storage[0];
  const Word ia = (Word)&storage[1];
  const Word entry = (Word)entry_name;
  const Word long_name = (Word)text;
  PRINT_RESULT(name, long_name, 8, evd, ia, major, minor);
  PRINT_RESULT(name, entry, 8, evd, ia, 0, 0);
  PRINT_RESULT(name, entry, -1, evd, ia, major, minor);
  PRINT_RESULT(name, entry, INT_MAX, evd, ia, major, minor);
  PRINT_RESULT(name, entry, 8, 0, ia, major, minor);
  PRINT_RESULT(name, entry, 8, evd, 0, major, minor);
  PRINT_RESULT(name, 0, 8, evd, ia, major, minor);
}

static void try_function(const char* name) {
  if (strcmp(name, "dat_registry_list_providers") == 0) return try_registry_list(name);
  if (strcmp(name, "dat_ia_openv") == 0) return try_open(name);
  if (strstr(name, "_registry_") || strcmp(name, "dat_strerror") == 0) {
    PRINT_RESULT(name, 0);
    if (!strstr(name, "_registry_")) PRINT_RESULT(name, UINT_MAX);
    return;
  }
  const Word handle = create_handle(name);
  PRINT_RESULT(name, 0);
  PRINT_RESULT(name, handle);
  if (strstr(name, "_post_") && !strstr(name, "_evd_")) {
    PRINT_RESULT(name, handle, 1);
    PRINT_RESULT(name, handle, -1);
    PRINT_RESULT(name, handle, INT_MAX);
  }
  // A number that no IA has.
  PRINT_RESULT(name, 0xffff);
}

int main(int argc, char** argv) {
  if (argc < 5) return 2;
  library = dlopen(argv[1], RTLD_NOW);
  if (library == nullptr) return 2;
  major = strtoul(argv[2], nullptr, 10);
  minor = strtoul(argv[3], nullptr, 10);
  for (int i = 4; i < argc; ++i) {
    if (fork() == 0) {
      alarm(20);
      try_function(argv[i]);
      _exit(0);
    }
    int status = 0;
    if (wait(&status) < 0 || status != 0) dprintf(STDOUT_FILENO, "crash\n");
  }
  return 0;
}
