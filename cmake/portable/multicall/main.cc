// `kvrelay`, both workers and `kvrelay-bench` in one program. argv[0] says which of them to run.
#include <sys/prctl.h>

#include <cerrno>
#include <cstring>

// CMakeLists.txt gives these names to the programs' main() functions.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
int kvrelay_main(int argc, char** argv);
int kvrelay_prefill_main(int argc, char** argv);
int kvrelay_decode_main(int argc, char** argv);
int kvrelay_bench_main(int argc, char** argv);
}
// NOLINTEND(readability-identifier-naming)

namespace {

struct Program {
  const char* name;
  int (*main)(int argc, char** argv);
};

constexpr Program kPrograms[] = {{"kvrelay-prefill", kvrelay_prefill_main},
                                 {"kvrelay-decode", kvrelay_decode_main},
                                 {"kvrelay-bench", kvrelay_bench_main}};

}  // namespace

int main(int argc, char** argv) {
  for (const Program& program : kPrograms) {
    if (std::strcmp(program_invocation_short_name, program.name) == 0) {
      prctl(PR_SET_NAME, program.name);  // Otherwise ps and top would show this file's name.
      return program.main(argc, argv);
    }
  }
  // A user's link to `kvrelay` may have any name.
  return kvrelay_main(argc, argv);
}
