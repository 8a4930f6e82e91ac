# mpi.cpp is not here: bench.mk compiles it once for each MPI.
add_library(bench_loop OBJECT native/loop.cpp native/options.cpp native/trial.cpp)

foreach(backend closeranks floor)
  add_executable(bench_${backend} native/${backend}.cpp)
  target_link_libraries(bench_${backend} PRIVATE bench_loop closeranks::closeranks)
endforeach()

add_executable(bench_general native/closeranks.cpp native/general.cpp)
target_link_libraries(bench_general PRIVATE bench_loop closeranks_internals)

add_library(bench_slow_yield MODULE native/slow_yield.cpp)

# The floor stands for the best that this very CPU can do.
target_compile_options(bench_floor PRIVATE -march=native)

# bench.mk compiles recovery_ulfm.cpp too.
add_executable(bench_recovery_closeranks native/recovery_closeranks.cpp native/recovery_loop.cpp)
target_link_libraries(bench_recovery_closeranks PRIVATE bench_loop closeranks::closeranks)

add_executable(bench_round_trip native/round_trip.cpp)
target_link_libraries(bench_round_trip PRIVATE Threads::Threads)
