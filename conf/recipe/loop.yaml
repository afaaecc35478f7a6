name: loop
