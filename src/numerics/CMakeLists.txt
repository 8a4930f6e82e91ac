target_sources(closeranks PRIVATE
  public_formats.cpp quantizer.cpp isa_dispatch.cpp stages.cpp subtrees.cpp wire_codec.cpp)

# Builds the kernels in namespace `isa`, with the remaining arguments as compiler flags.
function(closeranks_add_kernels isa vector_bytes)
  set(target closeranks_kernels_${isa})
  string(TOUPPER ${isa} upper_isa)
  add_library(${target} OBJECT codec_kernels.cpp reduce_kernels.cpp weighted_sum.cpp)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include
                                               ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE
    CLOSERANKS_KERNELS=${isa} CLOSERANKS_KERNELS_${upper_isa}
    CLOSERANKS_VECTOR_BYTES=${vector_bytes})
  # Fusing or reordering arithmetic would make the bits depend on the instruction set.
  target_compile_options(${target} PRIVATE -fno-fast-math -ffp-contract=off ${ARGN})
  if(CLOSERANKS_SANITIZE)
    # Optimising the instrumented loops further takes several times as long.
    target_compile_options(${target} PRIVATE -O1)
  endif()
  target_sources(closeranks PRIVATE $<TARGET_OBJECTS:${target}>)
  target_compile_definitions(closeranks PRIVATE CLOSERANKS_HAS_${upper_isa})
endfunction()

closeranks_add_kernels(portable 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  closeranks_add_kernels(avx2 32 -mavx2 -mf16c)
  closeranks_add_kernels(avx512 64 -mavx512f -mavx512bw -mavx512vl -mavx512dq)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  closeranks_add_kernels(neon 16)
endif()
