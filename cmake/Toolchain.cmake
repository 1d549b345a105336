# Language level, warnings, sanitizers and the tools that speed up a build.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# Optimising instrumented code takes longer than running its tests, except where CMakeLists.txt says.
set(CMAKE_CXX_FLAGS_SANITIZE "-O0 -g1")

# A multiply-add that the compiler fuses in one loop and not in its twin would break bit-exactness.
set(cxx_flags -ffp-contract=off)
list(APPEND cxx_flags -Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 reports both falsely inside std::string and std::optional.
  list(APPEND cxx_flags -Wno-restrict -Wno-maybe-uninitialized)
  # It takes the sources that a folder's unit includes for headers.
  list(APPEND cxx_flags -Wno-subobject-linkage)
  # Asio has fences, which TSan ignores.
  list(APPEND cxx_flags -Wno-tsan)
  # A local that hides another of the same type is one slip away from a wrong result.
  list(APPEND cxx_flags -Wshadow=compatible-local)
endif()
if(KVRELAY_WERROR)
  list(APPEND cxx_flags -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")

if(KVRELAY_SANITIZE)
  add_compile_options(-fsanitize=${KVRELAY_SANITIZE} -fno-sanitize-recover=all)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${KVRELAY_SANITIZE})
  # Instrumented programs are large, and GNU ld takes seconds over each.
  find_program(LLD ld.lld)
  if(LLD)
    add_link_options(-fuse-ld=lld)
  endif()
endif()

find_program(CCACHE ccache)
if(CCACHE)
  # With a base directory, two checkouts share their cache entries.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()
add_link_options(-Wl,--as-needed)
