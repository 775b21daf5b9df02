/* MPI and OpenMP: mpicc -fopenmp -o hybrid examples/hybrid.c && sublet run examples/hybrid.toml */
#include <mpi.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **words) {
    int rank, threads = 0, everywhere;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#pragma omp parallel reduction(+ : threads)
    threads++;
    MPI_Allreduce(&threads, &everywhere, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d: %d threads of %d, PID %d, GPUs [%s]\n", rank, threads, everywhere, getpid(), getenv("CUDA_VISIBLE_DEVICES"));
    fflush(stdout);
    sleep(count > 1 ? atoi(words[1]) : 0);
    return MPI_Finalize();
}
