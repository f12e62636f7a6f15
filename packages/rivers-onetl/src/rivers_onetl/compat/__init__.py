"""Every use of the private parts of onETL and Spark, and the versions that it was tested on."""
