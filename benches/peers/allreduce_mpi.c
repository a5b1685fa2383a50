/* Open MPI's side of allreduce.py. Arguments: SAMPLES BYTES:CALLS... */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static void all_reduce(float *data, int count) {
    MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void measure(int rank, int count, int calls, int samples) {
    float *data = malloc(count * sizeof(float));
    if (!data) MPI_Abort(MPI_COMM_WORLD, 1);
    for (int i = 0; i < count; i++) data[i] = i % 251 * (rank + 1);
    all_reduce(data, count);
    long long checksum = 0;
    for (int i = 0; i < count; i++) checksum += (long long)data[i] * (i % 7 + 1);
    if (rank == 0) printf("{\"checksum\": %lld, \"microseconds\": [", checksum);
    for (int sample = 0; sample < samples; sample++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double began = MPI_Wtime();
        for (int call = 0; call < calls; call++) all_reduce(data, count);
        double microseconds = (MPI_Wtime() - began) * 1e6 / calls;
        if (rank == 0) printf("%f%s", microseconds, sample + 1 < samples ? ", " : "]}");
    }
    free(data);
}

int main(int argc, char **argv) {
    int rank, bytes, calls;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 2; i < argc; i++) {
        if (sscanf(argv[i], "%d:%d", &bytes, &calls) != 2) MPI_Abort(MPI_COMM_WORLD, 2);
        if (rank == 0) printf(i == 2 ? "[" : ", ");
        measure(rank, bytes / sizeof(float), calls, atoi(argv[1]));
    }
    if (rank == 0) puts("]");
    return MPI_Finalize();
}
