%%MatrixMarket matrix coordinate real general
3 4 4
1 1 1.5
1 3 -2
3 2 2.5E-1
3 4 3
