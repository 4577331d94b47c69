/* Each rank sums a share of the strips under 4 / (1 + x * x), and rank 0 gathers the sums. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    const int strips = 1000000;
    int rank, ranks;
    double share = 0, pi;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    printf("rank %d of %d is in node %s\n", rank, ranks, getenv("_CONDOR_PROCNO"));
    for (int strip = rank; strip < strips; strip += ranks) {
        double x = (strip + 0.5) / strips;
        share += 4 / (1 + x * x) / strips;
    }
    MPI_Reduce(&share, &pi, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("pi is about %.8f\n", pi);
    return MPI_Finalize();
}
